/* What the activations and dropout do to one element. The CPU and CUDA kernels share these definitions. */
#pragma once

#include "philox.h"
#include "sequence.h"

#define DDPRT_SQRT_HALF 0.70710678F
#define DDPRT_LN2_HIGH 0x1.62e4p-1F /* short, so that its product with an exponent is exact */
#define DDPRT_LN2_LOW 0x1.7f7d1cp-20F

/* On the CPU's vector paths a call to libm would keep a loop from being vectorised, so these are plain arithmetic with
 * no branch. Each is within 3e-7 of the function, and keeps a NaN. */
#if defined(DDPRT_LANES) && DDPRT_LANES > 1

typedef struct {
    float series;
    uint32_t n; /* in two's complement */
} ddprt_exp_parts;

/* With x = n ln 2 + r, e^x is 2^n times the series of e^r. One more term is worth its cost only for e^x itself. */
DDPRT_INLINE ddprt_exp_parts ddprt_split_exp(float x, bool is_precise) {
    float shifted = x * 1.44269504F + 0x1.8p23F; /* the sum rounds to a whole number, which is then in the low bits */
    float n = shifted - 0x1.8p23F;
    float r = x - n * DDPRT_LN2_HIGH - n * DDPRT_LN2_LOW;
    float last = is_precise ? 1.0F / 720 + r * (1.0F / 5040) : 1.0F / 720;
    float series = 1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * last)))));
    return (ddprt_exp_parts){series, ddprt_bits_of(shifted) - ddprt_bits_of(0x1.8p23F)};
}

DDPRT_INLINE float ddprt_two_to(uint32_t n) {
    return ddprt_float_of((n + 127) << 23);
}

/* e^x for an x that is at most a rounding error over 0. */
DDPRT_INLINE float ddprt_exp_of_negative(float x) {
    ddprt_exp_parts parts = ddprt_split_exp(x, false);
    float power = parts.series * ddprt_two_to(parts.n);
    return x < -87 ? 0 : power;
}

/* 2^n is applied in halves, so that the result overflows, or becomes subnormal, only where e^x does. */
DDPRT_INLINE float ddprt_exp(float x) {
    bool vanishes = x < -104; /* masked logits are common, and an underflow is slow */
    ddprt_exp_parts parts = ddprt_split_exp(vanishes ? 0 : x > 89 ? 89 : x, true);
    uint32_t half = (uint32_t)((int32_t)parts.n / 2);
    float power = parts.series * ddprt_two_to(half) * ddprt_two_to(parts.n - half);
    return vanishes ? 0 : power;
}

/* With x = 2^n (1 + f) and s = f / (2 + f), it is n ln 2 plus the series of 2 atanh s, whose first term is f - s f. */
DDPRT_INLINE float ddprt_log(float x) {
    bool is_subnormal = x < 0x1p-126F;
    uint32_t least = ddprt_bits_of(DDPRT_SQRT_HALF), above = ddprt_bits_of(is_subnormal ? x * 0x1p23F : x) - least;
    float n = (float)((int32_t)above >> 23) - (is_subnormal ? 23.0F : 0);
    float f = ddprt_float_of((above & 0x7fffffU) + least) - 1, s = f / (2 + f), square = s * s;
    float rest = square * (2.0F / 3 + square * (2.0F / 5 + square * (2.0F / 7 + square * (2.0F / 9))));
    float logarithm = n * DDPRT_LN2_HIGH + (f - (s * (f - rest) - n * DDPRT_LN2_LOW));
    float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return ((x > 0) & (x < INFINITY)) ? logarithm : special;
}

DDPRT_INLINE float ddprt_tanh(float x) {
    float e = ddprt_exp_of_negative(-2 * fabsf(x)), square = x * x;
    float far = copysignf((1 - e) / (1 + e), x);
    float near = x * (1 + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315))));
    return square < 0.04F ? near : far; /* near 0, 1 - e has lost its digits */
}

/* The normal distribution's CDF, through erfc by formula 7.1.26 of Abramowitz and Stegun. */
DDPRT_INLINE float ddprt_normal_below(float x) {
    float t = 1 / (1 + 0.3275911F * DDPRT_SQRT_HALF * fabsf(x));
    float series = 0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
    float tail = 0.5F * t * series * ddprt_exp_of_negative(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
}

#else

DDPRT_INLINE float ddprt_exp_of_negative(float x) {
    return expf(x);
}

DDPRT_INLINE float ddprt_exp(float x) {
    return expf(x);
}

DDPRT_INLINE float ddprt_log(float x) {
    return logf(x);
}

DDPRT_INLINE float ddprt_tanh(float x) {
    return tanhf(x);
}

DDPRT_INLINE float ddprt_normal_below(float x) {
    return 0.5F * erfcf(-DDPRT_SQRT_HALF * x);
}

#endif

DDPRT_INLINE float ddprt_sigmoid(float x) {
    float e = ddprt_exp_of_negative(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

/* The tanh form of GELU is x sigmoid(LINEAR x + CUBIC x^3), since 1 + tanh u = 2 sigmoid 2u. */
#define DDPRT_GELU_LINEAR 1.59576912F
#define DDPRT_GELU_CUBIC (0.044715F * DDPRT_GELU_LINEAR)

DDPRT_INLINE float ddprt_gelu_gate(float x) {
    return ddprt_sigmoid(x * (DDPRT_GELU_LINEAR + DDPRT_GELU_CUBIC * x * x));
}

DDPRT_INLINE float ddprt_activated(ddprt_activation activation, float x) {
    switch (activation) {
    case DDPRT_RELU: return x < 0 ? 0 : x;
    case DDPRT_GELU: return x * ddprt_normal_below(x);
    case DDPRT_GELU_TANH: return x * ddprt_gelu_gate(x);
    case DDPRT_TANH: return ddprt_tanh(x);
    default: return ddprt_sigmoid(x);
    }
}

/* `saved` is what the forward pass saved: the input of a GELU, and the output of the others. */
DDPRT_INLINE float ddprt_input_gradient(ddprt_activation activation, float gradient, float saved) {
    switch (activation) {
    case DDPRT_RELU:
        return ddprt_float_of(ddprt_bits_of(gradient) &
                              (saved <= 0 ? 0 : UINT32_MAX)); /* a bit mask, which vectorises */
    case DDPRT_GELU:
        return gradient *
               (ddprt_normal_below(saved) + saved * 0.39894228F * ddprt_exp_of_negative(-0.5F * saved * saved));
    case DDPRT_GELU_TANH: {
        float gate = ddprt_gelu_gate(saved);
        return gradient * gate * (1 + saved * (1 - gate) * (DDPRT_GELU_LINEAR + 3 * DDPRT_GELU_CUBIC * saved * saved));
    }
    case DDPRT_TANH: return gradient * (1 - saved * saved);
    default: return gradient * saved * (1 - saved);
    }
}

DDPRT_INLINE float ddprt_swiglu_of(float gate, float up) {
    return gate * ddprt_sigmoid(gate) * up;
}

typedef struct {
    float gate, up;
} ddprt_swiglu_gradients;

DDPRT_INLINE ddprt_swiglu_gradients ddprt_swiglu_input_gradients(float gradient, float gate, float up) {
    float share = ddprt_sigmoid(gate);
    ddprt_swiglu_gradients grads = {gradient * up * share * (1 + gate * (1 - share)), gradient * (gate * share)};
    return grads;
}

/* One block of Philox decides whether four values are dropped. In dropout, these lie DDPRT_DROPPED_APART from each
 * other. In attention, they are four consecutive keys of one query. */
enum { DDPRT_DROPPED_APART = 32, DDPRT_DROPPED_TOGETHER = 4 * DDPRT_DROPPED_APART };

typedef struct {
    float at[4];
} ddprt_drop_factors;

DDPRT_INLINE ddprt_drop_factors ddprt_drop(ddprt_dropout_options dropout, uint64_t position) {
    ddprt_random_block bits = ddprt_philox(dropout.key, dropout.draw, position);
    float rate = dropout.rate, scale = 1 / (1 - rate);
    ddprt_drop_factors factors = {
        {ddprt_unit_interval(bits.a) < rate ? 0 : scale, ddprt_unit_interval(bits.b) < rate ? 0 : scale,
         ddprt_unit_interval(bits.c) < rate ? 0 : scale, ddprt_unit_interval(bits.d) < rate ? 0 : scale}};
    return factors;
}

/* A factor of a product, as mixed precision leaves it. */
DDPRT_INLINE float ddprt_rounded_factor(float x, ddprt_dtype precision) {
    return precision == DDPRT_F16    ? ddprt_from_f16(ddprt_to_f16(x))
           : precision == DDPRT_BF16 ? ddprt_from_bf16(ddprt_to_bf16(x))
                                     : x;
}
