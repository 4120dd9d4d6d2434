// Sorts and prefix sums of whole arrays, by CUB. Only cub.cu includes CUB's headers, which are slow to compile.
#pragma once

#include "kernels.h"

namespace ddprt {

// CUB's temporary storage. With a null `data`, a call only raises `nbytes` to what it needs.
struct Temporary {
    void *data;
    size_t nbytes;
};

struct Pairs {
    uint64_t *keys;
    uint32_t *values;
};

// A count over INT_MAX, which CUDA 11.8's CUB cannot take, fails as a launch does.

// A stable sort by the low `key_bits` of the keys. It overwrites both `pairs` and `spare`, and returns the one that
// holds the result.
Pairs sort_pairs(Pairs pairs, Pairs spare, size_t count, int key_bits, Temporary &temporary, ddprt_stream *stream);

// sums[i] = terms[0] + ... + terms[i - 1]
void exclusive_sum(uint64_t *sums, const uint64_t *terms, size_t count, Temporary &temporary, ddprt_stream *stream);

} // namespace ddprt
