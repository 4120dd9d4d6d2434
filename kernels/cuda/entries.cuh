// The entries of ddprt_cuda_kernels, each with the type that kernels.h gives it.
#pragma once

#include <type_traits>

#include "kernels.h"

namespace ddprt {

#define DDPRT_DECLARE(name) std::remove_pointer_t<decltype(ddprt_kernels::name)> name;
DDPRT_FOR_EACH_KERNEL(DDPRT_DECLARE)
#undef DDPRT_DECLARE

} // namespace ddprt
