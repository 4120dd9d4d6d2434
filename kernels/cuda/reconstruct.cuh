#ifndef DDPRT_CUDA_RECONSTRUCT_CUH
#define DDPRT_CUDA_RECONSTRUCT_CUH

#include "kernels.h"

namespace ddprt {

// residual -= P Q', leaving the parts of rank 0 alone.
void subtract_product(float *residual, const float *p, const float *q, ddprt_matrices matrices, ddprt_stream *stream);

} // namespace ddprt

#endif
