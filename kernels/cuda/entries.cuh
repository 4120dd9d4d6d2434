// The entries of ddprt_cuda_kernels, each with the type that kernels.h gives it.
#pragma once

#include <type_traits>

#include "kernels.h"

namespace ddprt {

#define DDPRT_DECLARE(name) std::remove_pointer_t<decltype(ddprt_kernels::name)> name;
DDPRT_FOR_EACH_KERNEL(DDPRT_DECLARE)
#undef DDPRT_DECLARE

// topk_encode with a residual, for a row that is long enough for several blocks. Else it returns false and does
// nothing.
bool take_topk_of_sum(float *values, int32_t *positions, float *rest, const float *left, const float *right,
                      size_t count, size_t k, ddprt_stream *stream);

} // namespace ddprt
