/* What `ddprt doctor` asks the module. It works without opening the device. bindings/ddprt/ffi/probe.lua calls it. */
#include <dlfcn.h>
#include <stdio.h>

#include "backend.h"

#pragma GCC visibility push(default)

void ddprt_module_versions(int *toolkit, int *driver) {
    *toolkit = CUDART_VERSION;
    if (cudaDriverGetVersion(driver) != cudaSuccess)
        *driver = 0;
}

/* Loads a library as the module would, through its run path. Returns NULL, or why it cannot. */
const char *ddprt_module_load(const char *name) {
    return dlopen(name, RTLD_NOW | RTLD_LOCAL) ? NULL : dlerror();
}

ddprt_status ddprt_module_count_gpus(int *count) {
    cudaError_t error = cudaGetDeviceCount(count);
    return ddprt_cuda_status(error == cudaSuccess && *count == 0 ? cudaErrorNoDevice : error, "looking for GPUs");
}

ddprt_status ddprt_module_describe_gpu(char name[256], int capability[2], size_t *nbytes, int gpu) {
    struct cudaDeviceProp properties;
    DDPRT_CUDA_TRY(cudaGetDeviceProperties(&properties, gpu), "describing a GPU");
    snprintf(name, 256, "%s", properties.name);
    capability[0] = properties.major;
    capability[1] = properties.minor;
    *nbytes = properties.totalGlobalMem;
    return DDPRT_OK;
}

#pragma GCC visibility pop
