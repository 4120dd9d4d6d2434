#pragma once

#include <cuda_runtime.h>

#include "error.h"

/* DDPRT_OK for cudaSuccess. Otherwise the message says what failed while `doing` it, and the remedy if one is known. */
ddprt_status ddprt_cuda_status(cudaError_t error, const char *doing);

#define DDPRT_CUDA_TRY(call, doing) DDPRT_TRY(ddprt_cuda_status(call, doing))
