/* Philox4x32-10 (Salmon et al., 2011). A value depends only on its key, draw and position, so any number of threads
 * on any device make the same tensor. */
#pragma once

#include "element.h"

typedef struct {
    uint32_t a, b, c, d;
} ddprt_random_block;

DDPRT_INLINE ddprt_random_block ddprt_philox(uint64_t key, uint64_t draw, uint64_t position) {
    ddprt_random_block x = {(uint32_t)position, (uint32_t)(position >> 32), (uint32_t)draw, (uint32_t)(draw >> 32)};
    uint32_t key_low = (uint32_t)key, key_high = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++) {
        uint64_t first = (uint64_t)0xD2511F53U * x.a, second = (uint64_t)0xCD9E8D57U * x.c;
        x.a = (uint32_t)(second >> 32) ^ x.b ^ key_low;
        x.b = (uint32_t)second;
        x.c = (uint32_t)(first >> 32) ^ x.d ^ key_high;
        x.d = (uint32_t)first;
        key_low += 0x9E3779B9U;
        key_high += 0xBB67AE85U;
    }
    return x;
}

DDPRT_INLINE float ddprt_unit_interval(uint32_t bits) {
    return (float)(int32_t)(bits >> 8) * 0x1p-24F;
}

DDPRT_INLINE float ddprt_random_value(ddprt_distribution distribution, float a, float b, uint64_t key, uint64_t draw,
                                      uint64_t position) {
    ddprt_random_block block = ddprt_philox(key, draw, position);
    float first = ddprt_unit_interval(block.a);
    if (distribution == DDPRT_UNIFORM) {
        float value = a + (b - a) * first;
        return value < b ? value : a; /* rounding can reach b */
    }
    return a + b * sqrtf(-2 * logf(1 - first)) * cosf(6.2831853F * ddprt_unit_interval(block.b));
}

/* Entry `row` of try `attempt` at replacing a zero or dependent column of a low-rank factor. */
DDPRT_INLINE float ddprt_redrawn_value(uint64_t seed, size_t matrix, size_t column, int attempt, size_t row) {
    uint64_t draw = ((uint64_t)matrix << 32) | ((uint64_t)column << 8) | (uint64_t)attempt;
    return ddprt_random_value(DDPRT_NORMAL, 0, 1, seed, draw, row);
}
