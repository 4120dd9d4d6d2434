// The entries of ddprt_cuda_kernels, each with the type that kernels.h gives it.
#pragma once

#include <type_traits>

#include "kernels.h"

namespace ddprt {

#define DDPRT_DECLARE(name) std::remove_pointer_t<decltype(ddprt_kernels::name)> name;
DDPRT_FOR_EACH_KERNEL(DDPRT_DECLARE)
#undef DDPRT_DECLARE

// Takes the scratch memory that topk needs for these sizes. If this succeeds, topk cannot run out.
bool reserve_for_topk(size_t rows, size_t length, ddprt_stream *stream);

} // namespace ddprt
