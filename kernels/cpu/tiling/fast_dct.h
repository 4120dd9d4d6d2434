#pragma once

#include "../vector.h"

enum { SHORTEST_FAST_DCT = 8, LONGEST_FAST_DCT = 64 };

/* The scalar path keeps to the matrix, which is the definition. */
DDPRT_INLINE bool has_fast_dct(size_t length) {
    return LANES > 1 && length >= SHORTEST_FAST_DCT && length <= LONGEST_FAST_DCT && (length & (length - 1)) == 0;
}

/* The orthonormal DCT-II of LANES neighbouring columns, or its inverse. The strides are between rows, and
 * `to` may be `from`. */
void ON_PATH(fast_dct)(float *to, size_t to_stride, const float *from, size_t from_stride, size_t length, bool inverse);
