/* The packed payloads, and what the codecs do to one value. The CPU and CUDA kernels share these definitions.
 *
 * A payload is a row of records of 32-bit words. A record has a header of floats and then its values' codes, the first
 * in the lowest bits of the first word. Spare bits are 0. */
#pragma once

#include "philox.h"

enum { DDPRT_WORD_BITS = 32 };

DDPRT_INLINE size_t ddprt_code_words(size_t count, int bits) {
    return (count * bits + DDPRT_WORD_BITS - 1) / DDPRT_WORD_BITS;
}

/* ---- Signs: a record for each part, headed by its scale. A code of 1 is +scale, and 0 is -scale. ---- */

enum { DDPRT_SIGN_HEADER = 1, DDPRT_SIGN_TILE = 4096 };

DDPRT_INLINE size_t ddprt_sign_tiles(size_t count) {
    return (count + DDPRT_SIGN_TILE - 1) / DDPRT_SIGN_TILE;
}

DDPRT_INLINE bool ddprt_sign_code(float x) {
    return x >= 0;
}

DDPRT_INLINE float ddprt_sign_value(bool code, float scale) {
    return code ? scale : -scale;
}

/* ---- Quantised values: a record for each block, headed by its minimum and its maximum. ---- */

enum { DDPRT_QUANTIZED_HEADER = 2 };

DDPRT_INLINE size_t ddprt_quantized_words(size_t count, ddprt_quantizer quantizer) {
    size_t whole = count / quantizer.block, rest = count % quantizer.block;
    return whole * (DDPRT_QUANTIZED_HEADER + ddprt_code_words(quantizer.block, quantizer.bits)) +
           (rest ? DDPRT_QUANTIZED_HEADER + ddprt_code_words(rest, quantizer.bits) : 0);
}

/* Turns a float's bits into an integer of the same order, and back. Their minimum and maximum do not depend on the
 * order of evaluation. */
DDPRT_INLINE int32_t ddprt_flip_order(uint32_t bits) {
    return (int32_t)(bits ^ ((uint32_t)((int32_t)bits >> 31) >> 1));
}

/* A block's evenly spaced levels. The fields are halved, since the distance between two floats can overflow. */
typedef struct {
    float half_low, half_range, half_step, top;
} ddprt_levels;

DDPRT_INLINE ddprt_levels ddprt_levels_of(uint32_t low_bits, uint32_t high_bits, int bits) {
    float half_low = 0.5F * ddprt_float_of(low_bits), half_range = 0.5F * ddprt_float_of(high_bits) - half_low;
    float top = (float)((1 << bits) - 1);
    ddprt_levels levels = {half_low, half_range, half_range / top, top};
    return levels;
}

/* Rounds down after adding `dither`, which is in [0, 1) and a multiple of 2^-16, so that the sum never passes the next
 * level. */
DDPRT_INLINE int32_t ddprt_quantized_code(float x, ddprt_levels levels, float dither) {
    float level = (0.5F * x - levels.half_low) / levels.half_range * levels.top;
    return (int32_t)((level > 0 ? level : 0) + dither); /* a constant block gives NaN, and so 0 */
}

/* A sender's share of the mean, where `twice_share` is 2 / senders. */
DDPRT_INLINE float ddprt_quantized_share(int32_t code, ddprt_levels levels, float twice_share) {
    return (levels.half_low + (float)code * levels.half_step) * twice_share;
}

DDPRT_INLINE uint32_t ddprt_dither_seed(ddprt_quantizer quantizer, size_t block) {
    return quantizer.stochastic ? ddprt_philox(quantizer.key, quantizer.draw, block).a : 0;
}

/* MurmurHash3's finaliser on a counter. Philox for every value would cost more than all the rest of the codec. */
DDPRT_INLINE float ddprt_dither(uint32_t seed, uint32_t position) {
    uint32_t hash = seed + position * 0x9E3779B9U;
    hash = (hash ^ (hash >> 16)) * 0x85EBCA6BU;
    hash = (hash ^ (hash >> 13)) * 0xC2B2AE35U;
    return (float)(int32_t)(hash >> 16) * 0x1p-16F;
}
