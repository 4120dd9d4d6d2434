// The sequence kernels, each with the type of its entry in the table.
#pragma once

#include <type_traits>

#include "sequence.h"

namespace ddprt::sequence {

#define DDPRT_SEQUENCE_ENTRY(name) std::remove_pointer_t<decltype(ddprt_sequence_kernels::name)> name;
DDPRT_FOR_EACH_SEQUENCE_KERNEL(DDPRT_SEQUENCE_ENTRY)

} // namespace ddprt::sequence
