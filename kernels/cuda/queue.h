/* What the CUDA kernels need from the module that runs them, and what they give it. */
#ifndef DDPRT_CUDA_QUEUE_H
#define DDPRT_CUDA_QUEUE_H

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What `native` of a CUDA ddprt_stream points to. */
typedef struct {
    cudaStream_t stream;
    int multiprocessors;
    cudaError_t failure; /* of the first launch that failed since the module last cleared it */
    cublasHandle_t blas; /* bound to `stream`, with a workspace of its own */
    __typeof__(cublasSgemmStridedBatched) *multiply;
} ddprt_cuda_queue;

extern const ddprt_kernels ddprt_cuda_kernels;

/* Launches an empty kernel, which fails if the module has no code that this GPU can run. */
void ddprt_cuda_probe(ddprt_stream *stream);

#ifdef __cplusplus
}
#endif
#endif
