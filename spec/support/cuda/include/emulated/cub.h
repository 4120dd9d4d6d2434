// What the stand-ins for CUB's algorithms share. Each runs as a kernel of one thread, so that the emulation checks its
// order in the stream and every access that it makes.
#ifndef EMULATED_CUB_H
#define EMULATED_CUB_H

#include <cuda_runtime.h>

namespace emulated {

// The temporary storage is overwritten first, which shows if the caller keeps anything else in it.
template <class Body> __global__ void cub_kernel(char *storage, size_t nbytes, Body body) {
    for (size_t i = 0; i < nbytes; i++)
        ((volatile char *)storage)[i] = 0x5a;
    body();
}

// CUB's two calls: with null storage it gives the size and does no work, and with too little it fails. Like CUB, it
// also fails with the error of an earlier CUDA call that nobody has cleared.
template <class Body> cudaError_t run_cub(void *storage, size_t &nbytes, int count, cudaStream_t stream, Body body) {
    size_t needed = 767 + size_t(count) / 8;
    if (!storage) {
        nbytes = needed;
        return cudaSuccess;
    }
    if (count < 0 || nbytes < needed)
        return cudaErrorInvalidValue;
    cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, stream, nullptr, 0};
    cudaError_t error = cudaLaunchKernelEx(&config, cub_kernel<Body>, (char *)storage, needed, body);
    return error != cudaSuccess ? error : cudaGetLastError();
}

} // namespace emulated

#endif
