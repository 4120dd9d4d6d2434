#pragma once

#include "kernels.h"

namespace ddprt {

// Takes the scratch memory that topk needs for these sizes. If this succeeds, topk cannot run out.
bool reserve_for_topk(size_t rows, size_t length, ddprt_stream *stream);

} // namespace ddprt
