/* What parameter freezing does to one scalar. The CPU and CUDA kernels share these definitions. */
#pragma once

#include "element.h"

/* A scalar's counter has the length of its last freeze in the low 16 bits, and the checks that remain of it in the
 * high. */
enum { DDPRT_LONGEST_FREEZE = 0x7fff };

/* Selects by bit mask: compilers turn `?:` into a conditional store, which they do not vectorise. */
DDPRT_INLINE uint32_t ddprt_blend(bool first, uint32_t a, uint32_t b) {
    uint32_t keep = first ? UINT32_MAX : 0;
    return (a & keep) | (b & ~keep);
}

DDPRT_INLINE float ddprt_smooth(float average, float value, float ema, bool is_active) {
    float next = ema * average + (1 - ema) * value;
    return ddprt_float_of(ddprt_blend(is_active, ddprt_bits_of(next), ddprt_bits_of(average)));
}

/* Returns whether the scalar is active after the check. */
DDPRT_INLINE bool ddprt_check_scalar(float *mean, float *magnitude, uint32_t *counter, bool is_active, float change,
                                     float ema, float threshold) {
    float drift = ddprt_smooth(*mean, change, ema, is_active);
    float size = ddprt_smooth(*magnitude, fabsf(change), ema, is_active);
    uint32_t length = *counter & 0xffffU, left = *counter >> 16;
    uint32_t next = ddprt_blend(fabsf(drift) <= threshold * size, length + (length < DDPRT_LONGEST_FREEZE), length / 2);
    left = ddprt_blend(is_active, next, left - (left > 0));
    *mean = drift;
    *magnitude = size;
    *counter = left << 16 | ddprt_blend(is_active, next, length);
    return left == 0;
}

/* A mask's digest is the sum of this over its words of 64 bits, the first in the lowest bit. */
DDPRT_INLINE uint64_t ddprt_digest_word(uint64_t mask_bits, size_t word) {
    uint64_t hash = mask_bits + (word + 1) * 0x9E3779B97F4A7C15U;
    hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93U;
    hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93U;
    return hash ^ (hash >> 32);
}
