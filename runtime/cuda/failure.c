/* Turns CUDA's errors into messages that name the cause and the remedy. */
#include <stdlib.h>

#include "backend.h"

/* The runtime gives one error for a driver that is missing and for one that is old. */
static ddprt_status unfit_driver(void) {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return ddprt_fail(DDPRT_EDEVICE, "cuda: no NVIDIA driver was found (libcuda.so.1). Install the driver, start a "
                                         "container with `--gpus all`, or use `--device cpu`");
    return ddprt_fail(DDPRT_EDEVICE,
                      "cuda: the NVIDIA driver is too old: it supports CUDA %d.%d, and ddprt was built with %d.%d. "
                      "Update the driver, or rebuild with an older CUDA toolkit",
                      driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

static ddprt_status no_gpu(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        return ddprt_fail(DDPRT_EDEVICE,
                          "cuda: no GPU is visible with CUDA_VISIBLE_DEVICES=\"%s\". Unset it, name a GPU that "
                          "`nvidia-smi -L` lists, or use `--device cpu`",
                          visible);
    return ddprt_fail(DDPRT_EDEVICE,
                      "cuda: the driver found no GPU. Check that `nvidia-smi -L` lists one, or use `--device cpu`");
}

static ddprt_status no_kernel_image(void) {
    int gpu = 0, major = 0, minor = 0;
    cudaGetDevice(&gpu);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu);
    bool is_dropped = CUDART_VERSION >= 13000 && 10 * major + minor < 75;
    return ddprt_fail(DDPRT_EDEVICE,
                      "cuda: this build has no kernel image that GPU %d (compute capability %d.%d) can run. Rebuild "
                      "%swith -DCMAKE_CUDA_ARCHITECTURES=%d%d",
                      gpu, major, minor,
                      is_dropped ? "in a new folder with the nvcc of CUDA 12, since 13 has dropped this GPU, and " : "",
                      major, minor);
}

static const char *remedy_for(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return ". See with `nvidia-smi` what holds the GPU's memory, and free some";
    case cudaErrorSystemDriverMismatch: return ". The driver was updated while loaded: restart the machine";
    case cudaErrorDevicesUnavailable:
        return ". Another process has the GPU to itself: start at most one rank a GPU, or change its compute mode";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure: return ". An earlier kernel may be the cause: compute-sanitizer will name it";
    default: return "";
    }
}

ddprt_status ddprt_cuda_status(cudaError_t error, const char *doing) {
    if (error == cudaSuccess)
        return DDPRT_OK;
    cudaGetLastError(); /* clears the error, or a later call would report it again */
    switch (error) {
    case cudaErrorStubLibrary:
        return ddprt_fail(DDPRT_EDEVICE, "cuda: the libcuda that was loaded is the toolkit's stub, not a driver. Take "
                                         "the stubs folder out of LD_LIBRARY_PATH, and install the NVIDIA driver");
    case cudaErrorInsufficientDriver: return unfit_driver();
    case cudaErrorNoDevice: return no_gpu();
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion: return no_kernel_image();
    default:
        return ddprt_fail(error == cudaErrorMemoryAllocation ? DDPRT_ENOMEM : DDPRT_EDEVICE,
                          "cuda: %s failed: %s (%s)%s", doing, cudaGetErrorString(error), cudaGetErrorName(error),
                          remedy_for(error));
    }
}
