/* Block-scaled codes. The CPU and CUDA kernels share these definitions, and give the same bits.
 *
 * A payload has a record for each block: its scale, and then its codes, the first in the lowest bits. The integers'
 * scale is the block's largest magnitude, as an f32. The floats' is an E8M0 code, as in the Open Compute Project's
 * Microscaling specification. Spare bits are 0, and a record of zeros stands for zeros. */
#pragma once

#include "code_kernels.h"

enum { DDPRT_INFINITY_BITS = 0x7f800000 };

DDPRT_INLINE bool ddprt_is_integer_format(int format) {
    return format == DDPRT_INT8 || format == DDPRT_INT4;
}

DDPRT_INLINE int ddprt_scaled_bits(int format) {
    return format == DDPRT_INT4 || format == DDPRT_E2M1 ? 4 : 8;
}

DDPRT_INLINE size_t ddprt_scale_nbytes(int format) {
    return ddprt_is_integer_format(format) ? sizeof(float) : 1;
}

DDPRT_INLINE size_t ddprt_scaled_record_nbytes(int format, size_t block) {
    return ddprt_scale_nbytes(format) + ddprt_packed_nbytes(block, ddprt_scaled_bits(format));
}

/* These integers have the order of the magnitudes, with NaN last. */
DDPRT_INLINE int32_t ddprt_magnitude_bits(float x) {
    return (int32_t)(ddprt_bits_of(x) & 0x7fffffffU);
}

DDPRT_INLINE float ddprt_largest_integer(int format) {
    return format == DDPRT_INT8 ? 127 : 7;
}

/* `stored` heads the record. A value times `boost` times `inverse` is in the codes' range. There are two factors
 * because the inverse of a tiny magnitude overflows. */
typedef struct {
    uint32_t stored;
    float boost, inverse;
} ddprt_block_scale;

/* `largest` is the greatest ddprt_magnitude_bits in the block. With inf or NaN there, the block decodes to NaN. */
DDPRT_INLINE ddprt_block_scale ddprt_block_scale_of(int format, int32_t largest) {
    ddprt_block_scale scale = {0, 1, 0};
    if (ddprt_is_integer_format(format)) {
        float magnitude = ddprt_float_of((uint32_t)largest);
        scale.stored = largest < DDPRT_INFINITY_BITS ? (uint32_t)largest : 0x7fc00000U;
        scale.boost = magnitude < 0x1p-64F ? 0x1p64F : 1;
        scale.inverse = largest ? ddprt_largest_integer(format) / (magnitude * scale.boost) : 0;
    } else {
        /* The power of two at or below the largest magnitude, over the largest that the codes hold. */
        int32_t exponent = (largest >> 23) - (format == DDPRT_E4M3 ? 8 : 2);
        exponent = exponent > 0 ? exponent : 0;
        scale.stored = largest < DDPRT_INFINITY_BITS ? (uint32_t)exponent : 0xffU;
        scale.inverse = ddprt_float_of((uint32_t)(254 - exponent) << 23);
    }
    return scale;
}

/* ddprt_code_nearest for a finite x, in half the instructions. The anchor's last bit is worth one step of the format at
 * that magnitude, so adding it rounds. Its low bits already hold the code's exponent. */
DDPRT_INLINE uint32_t ddprt_finite_float_code(int format, float x) {
    ddprt_small_float of = ddprt_small_float_of(format);
    int32_t magnitude = ddprt_magnitude_bits(x), largest = ddprt_magnitude_bits(of.largest);
    int32_t kept = magnitude < largest ? magnitude : largest, lowest = (int32_t)of.lowest << 23;
    uint32_t power = (uint32_t)(kept > lowest ? kept : lowest) & DDPRT_INFINITY_BITS, dropped = 23 - of.fraction_bits;
    uint32_t anchor = power + (power >> dropped) + ((dropped << 23) - (of.lowest << of.fraction_bits));
    uint32_t code = ddprt_bits_of(ddprt_float_of((uint32_t)kept) + ddprt_float_of(anchor)) & 0x7fU;
    return code | (ddprt_bits_of(x) >> 31 << of.sign_bit);
}

/* The nearest code, or the even one at a tie. Floats saturate. Adding 1.5 * 2^23 leaves an integer in the low bits. */
DDPRT_INLINE uint32_t ddprt_scaled_code(int format, float x, ddprt_block_scale scale) {
    if (!ddprt_is_integer_format(format))
        return ddprt_finite_float_code(format, x * scale.inverse);
    return ddprt_bits_of(x * scale.boost * scale.inverse + 0x1.8p23F) & (format == DDPRT_INT8 ? 0xffU : 0xfU);
}

DDPRT_INLINE float ddprt_scale_value(int format, uint32_t stored) {
    return ddprt_is_integer_format(format) ? ddprt_float_of(stored) : ddprt_code_value(DDPRT_E8M0, stored);
}

/* The largest integer times its rounded inverse is exactly 1, so a block's largest magnitude comes back as it was. */
DDPRT_INLINE float ddprt_times_scale(int format, float value, float scale) {
    return (ddprt_is_integer_format(format) ? value * (1 / ddprt_largest_integer(format)) : value) * scale;
}

DDPRT_INLINE float ddprt_scaled_value(int format, uint32_t code, float scale) {
    return ddprt_times_scale(format, ddprt_code_value(format, code), scale);
}

/* A mean is the sum of the values times `share`, over `divisor`. `share` is a power of two, so that rounds as the plain
 * sum over the count does, but cannot overflow. */
typedef struct {
    float share, divisor;
} ddprt_mean_factors;

DDPRT_INLINE ddprt_mean_factors ddprt_mean_factors_of(size_t senders) {
    ddprt_mean_factors factors = {1, (float)senders};
    for (; factors.divisor > 1; factors.divisor /= 2)
        factors.share /= 2;
    return factors;
}
