// What the packed codecs' kernels share. Each thread handles four values at a time, whose codes lie in one word.
#pragma once

#include "block.cuh"
#include "codec.h"

namespace ddprt {

constexpr int QUAD = 4;
using Quad = Values<float, QUAD>;

// The codes of the four values from `first`, in the lowest bits.
DDPRT_DEVICE uint32_t load_codes(const uint32_t *words, size_t first, int bits) {
    return words[first * bits / DDPRT_WORD_BITS] >> (first * bits % DDPRT_WORD_BITS);
}

// The whole warp calls it, on consecutive values; lanes join their codes into words. Past `end`, codes are 0.
DDPRT_DEVICE void store_codes(uint32_t *words, size_t first, size_t end, int bits, uint32_t codes) {
    int shift = (int)(first * bits % DDPRT_WORD_BITS);
    codes <<= shift;
    for (int distance = 1; distance * QUAD * bits < DDPRT_WORD_BITS; distance *= 2)
        codes |= __shfl_xor_sync(ALL_LANES, codes, distance);
    if (shift == 0 && first < end)
        words[first * bits / DDPRT_WORD_BITS] = codes;
}

} // namespace ddprt
