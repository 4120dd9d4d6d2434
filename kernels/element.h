/* What each operation does to one element. The CPU and CUDA kernels share these definitions. */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels.h"

#ifdef __CUDACC__
#define DDPRT_INLINE static __host__ __device__ __forceinline__
#else
#define DDPRT_INLINE static inline __attribute__((always_inline))
#endif

/* A column is linearly dependent if Gram-Schmidt leaves less than this share of its norm. */
#define DDPRT_DEPENDENT_BELOW 1e-6

DDPRT_INLINE size_t ddprt_element_nbytes(ddprt_dtype dtype) {
    switch (dtype) {
    case DDPRT_U8: return 1;
    case DDPRT_F16:
    case DDPRT_BF16: return 2;
    case DDPRT_I64:
    case DDPRT_F64: return 8;
    default: return 4;
    }
}

DDPRT_INLINE bool ddprt_is_integer(ddprt_dtype dtype) {
    return dtype == DDPRT_I32 || dtype == DDPRT_I64 || dtype == DDPRT_U8;
}

DDPRT_INLINE uint32_t ddprt_bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

DDPRT_INLINE float ddprt_float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

DDPRT_INLINE float ddprt_from_bf16(uint16_t x) {
    return ddprt_float_of((uint32_t)x << 16);
}

DDPRT_INLINE uint16_t ddprt_to_bf16(float x) {
    uint32_t bits = ddprt_bits_of(x);
    uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1);
    return (uint16_t)((x != x ? bits | 0x400000U : rounded) >> 16);
}

DDPRT_INLINE float ddprt_from_f16(uint16_t x) {
    uint32_t magnitude = x & 0x7fffU;
    float value = magnitude < 0x400    ? (float)magnitude * 0x1p-24F
                  : magnitude < 0x7c00 ? ddprt_float_of((magnitude << 13) + (112U << 23))
                                       : ddprt_float_of((magnitude << 13) | 0x7f800000U);
    return ddprt_float_of(ddprt_bits_of(value) | ((uint32_t)(x & 0x8000U) << 16));
}

DDPRT_INLINE uint16_t ddprt_to_f16(float x) {
    uint32_t bits = ddprt_bits_of(x) & 0x7fffffffU, half;
    if (bits >= 0x47800000U)
        half = bits > 0x7f800000U ? 0x7e00 : 0x7c00;
    else if (bits < 0x38800000U) /* floats near 0.5 are 2^-24 apart, as subnormal halves are, so the sum rounds */
        half = ddprt_bits_of(ddprt_float_of(bits) + 0.5F) - ddprt_bits_of(0.5F);
    else
        half = (bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1)) >> 13;
    return (uint16_t)(half | ((ddprt_bits_of(x) >> 16) & 0x8000U));
}

/* The bits of |x|, which have the same order as |x|; 0 for inf and NaN. */
DDPRT_INLINE int32_t ddprt_finite_magnitude(float x) {
    int32_t magnitude = (int32_t)(ddprt_bits_of(x) & 0x7fffffffU);
    return magnitude < 0x7f800000 ? magnitude : 0;
}

/* The power of two that brings a sum of `terms` values, none over the magnitude `largest`, to the top of f16's range.
 */
DDPRT_INLINE float ddprt_f16_scale(int32_t largest, int terms) {
    int shift = 14 - ((largest >> 23) - 127);
    for (int reach = 1; reach < terms; reach *= 2)
        shift--;
    return ddprt_float_of((uint32_t)((shift > 126 ? 126 : shift < -126 ? -126 : shift) + 127) << 23);
}

DDPRT_INLINE int64_t ddprt_load_integer(const void *x, ddprt_dtype dtype, size_t i) {
    return dtype == DDPRT_U8    ? ((const uint8_t *)x)[i]
           : dtype == DDPRT_I32 ? ((const int32_t *)x)[i]
                                : ((const int64_t *)x)[i];
}

/* Wraps, as integer arithmetic does. */
DDPRT_INLINE void ddprt_store_integer(void *x, ddprt_dtype dtype, size_t i, int64_t value) {
    if (dtype == DDPRT_U8)
        ((uint8_t *)x)[i] = (uint8_t)value;
    else if (dtype == DDPRT_I32)
        ((int32_t *)x)[i] = (int32_t)value;
    else
        ((int64_t *)x)[i] = value;
}

DDPRT_INLINE double ddprt_load_number(const void *x, ddprt_dtype dtype, size_t i) {
    switch (dtype) {
    case DDPRT_F32: return ((const float *)x)[i];
    case DDPRT_F16: return ddprt_from_f16(((const uint16_t *)x)[i]);
    case DDPRT_BF16: return ddprt_from_bf16(((const uint16_t *)x)[i]);
    case DDPRT_F64: return ((const double *)x)[i];
    case DDPRT_U8: return ((const uint8_t *)x)[i];
    case DDPRT_I32: return ((const int32_t *)x)[i];
    default: return (double)((const int64_t *)x)[i];
    }
}

/* Integers truncate and saturate, and take NaN as 0. */
DDPRT_INLINE void ddprt_store_number(void *x, ddprt_dtype dtype, size_t i, double value) {
    switch (dtype) {
    case DDPRT_F32: ((float *)x)[i] = (float)value; break;
    case DDPRT_F16: ((uint16_t *)x)[i] = ddprt_to_f16((float)value); break;
    case DDPRT_BF16: ((uint16_t *)x)[i] = ddprt_to_bf16((float)value); break;
    case DDPRT_F64: ((double *)x)[i] = value; break;
    case DDPRT_U8: ((uint8_t *)x)[i] = (uint8_t)(int32_t)(value > 255 ? 255 : value > 0 ? value : 0); break;
    case DDPRT_I32:
        ((int32_t *)x)[i] = (int32_t)(value > INT32_MAX   ? INT32_MAX
                                      : value < INT32_MIN ? INT32_MIN
                                      : value == value    ? value
                                                          : 0);
        break;
    default:
        ((int64_t *)x)[i] = value >= 0x1p63   ? INT64_MAX
                            : value < -0x1p63 ? INT64_MIN
                            : value == value  ? (int64_t)value
                                              : 0;
    }
}

/* The sign of 0 is 0, and of NaN is NaN. Halves round to even. */
DDPRT_INLINE float ddprt_unary_float(ddprt_unary op, float x) {
    switch (op) {
    case DDPRT_ABS: return fabsf(x);
    case DDPRT_SIGN: return x > 0 ? 1.0F : x < 0 ? -1.0F : x;
    case DDPRT_SQRT: return sqrtf(x);
    case DDPRT_ROUND: return rintf(x);
    case DDPRT_FLOOR: return floorf(x);
    case DDPRT_EXP: return expf(x);
    default: return logf(x);
    }
}

DDPRT_INLINE int64_t ddprt_unary_integer(ddprt_unary op, int64_t x) {
    if (op == DDPRT_SIGN)
        return (x > 0) - (x < 0);
    return x < 0 ? (int64_t)(0 - (uint64_t)x) : x;
}

/* `scale` is for DDPRT_ADD. The minimum and maximum keep a NaN from either side. */
DDPRT_INLINE float ddprt_binary_float(ddprt_binary op, float x, float y, float scale) {
    switch (op) {
    case DDPRT_ADD: return x + scale * y;
    case DDPRT_MUL: return x * y;
    case DDPRT_DIV: return x / y;
    case DDPRT_MINIMUM: return ((y < x) | (y != y)) ? y : x;
    case DDPRT_MAXIMUM: return ((y > x) | (y != y)) ? y : x;
    default: return y;
    }
}

/* Division rounds down. Division by zero returns x, and the kernel records the fault. */
DDPRT_INLINE int64_t ddprt_binary_integer(ddprt_binary op, int64_t x, int64_t y, int64_t scale) {
    switch (op) {
    case DDPRT_ADD: return (int64_t)((uint64_t)x + (uint64_t)scale * (uint64_t)y);
    case DDPRT_MUL: return (int64_t)((uint64_t)x * (uint64_t)y);
    case DDPRT_DIV:
        return y == 0 ? x : y == -1 ? (int64_t)(0 - (uint64_t)x) : x / y - (x % y != 0 && (x < 0) != (y < 0));
    case DDPRT_MINIMUM: return y < x ? y : x;
    case DDPRT_MAXIMUM: return y > x ? y : x;
    default: return y;
    }
}

#define DDPRT_COMPARE(op, x, y)                                                                                        \
    ((op) == DDPRT_EQ   ? (x) == (y)                                                                                   \
     : (op) == DDPRT_NE ? (x) != (y)                                                                                   \
     : (op) == DDPRT_LT ? (x) < (y)                                                                                    \
     : (op) == DDPRT_LE ? (x) <= (y)                                                                                   \
     : (op) == DDPRT_GT ? (x) > (y)                                                                                    \
                        : (x) >= (y))

/* A key whose unsigned order is the order of top-k. NaN is the largest, and the two zeros are equal. */
DDPRT_INLINE uint32_t ddprt_rank_key(float x, bool by_magnitude) {
    uint32_t bits = ddprt_bits_of(x), magnitude = bits & 0x7fffffffU;
    if (magnitude > 0x7f800000U)
        return UINT32_MAX;
    return by_magnitude ? magnitude << 1 : bits >> 31 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}
