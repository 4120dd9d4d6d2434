// A stable sort of a lookup's positions.
#ifndef DDPRT_CUDA_SORT_CUH
#define DDPRT_CUDA_SORT_CUH

#include "kernels.h"

namespace ddprt {

// `number` counts a lookup's positions in the order [outer][inner][picked], or [picked] if they are shared.
struct alignas(16) Pick {
    uint64_t position, number;
};

size_t position_count(const ddprt_lookup &lookup);
size_t sort_nbytes(const ddprt_lookup &lookup, ddprt_stream *stream);
// Returns the picks by position and then by number, somewhere in `memory`, which has sort_nbytes aligned to 16.
// Positions outside the axis do no harm, but leave the order undefined.
const Pick *sort_picks(void *memory, const ddprt_lookup &lookup, ddprt_stream *stream);

} // namespace ddprt

#endif
