#pragma once

#include "cuda/queue.h"

/* Loads cuBLAS, and gives the queue a handle on its stream. After a failure too, the caller closes it. */
ddprt_status ddprt_cuda_blas_open(ddprt_cuda_queue *queue, void **workspace);
void ddprt_cuda_blas_close(ddprt_cuda_queue *queue, void *workspace);
