/* The DCT of a short power of two as straight-line code, with a column in each lane. A DCT-II is a DCT-II and a DCT-IV
 * of half the length, and a DCT-IV is rotations and two DCT-IIs of half the length. At 64 that takes 10 operations a
 * value. Every step is orthogonal but for a scale, so it magnifies no rounding error, as dividing by cosines would.
 * The transforms here leave out the normalisation until the end. */
#include "fast_dct.h"

typedef float row __attribute__((vector_size(sizeof(vector))));

/* Once the loops are unrolled, the compiler computes the cosines. */
#define EACH(i, first, end) _Pragma("GCC unroll 64") for (int i = (first); i < (end); i++)

/* The sums of a line's values and their mirror images, and then the differences. */
DDPRT_INLINE void fold(row *halves, const row *x, int half) {
    EACH(j, 0, half) {
        halves[j] = x[j] + x[2 * half - 1 - j];
        halves[half + j] = x[j] - x[2 * half - 1 - j];
    }
}

DDPRT_INLINE void unfold(row *x, const row *halves, int half) {
    EACH(j, 0, half) {
        x[j] = halves[j] + halves[half + j];
        x[2 * half - 1 - j] = halves[j] - halves[half + j];
    }
}

DDPRT_INLINE void interleave(row *x, const row *halves, int half) {
    EACH(k, 0, 2 * half) {
        x[k] = halves[k % 2 * half + k / 2];
    }
}

DDPRT_INLINE void deinterleave(row *halves, const row *x, int half) {
    EACH(k, 0, 2 * half) {
        halves[k % 2 * half + k / 2] = x[k];
    }
}

/* The second half alternates in sign, which turns the sine transform that it needs into a reversed DCT-II. */
DDPRT_INLINE void rotate(row *halves, const row *x, int half) {
    EACH(j, 0, half) {
        double angle = 3.14159265358979323846 * (2 * j + 1) / (8 * half);
        float cosine = (float)cos(angle), sine = (float)sin(angle);
        row a = x[j], b = x[2 * half - 1 - j];
        halves[j] = a * cosine + b * sine;
        halves[half + j] = j % 2 ? a * sine - b * cosine : b * cosine - a * sine;
    }
}

DDPRT_INLINE void join_rotated(row *x, const row *halves, int half) {
    x[0] = halves[0];
    x[2 * half - 1] = -halves[half];
    EACH(k, 1, half) {
        x[2 * k - 1] = halves[k] - halves[2 * half - k];
        x[2 * k] = halves[k] + halves[2 * half - k];
    }
}

DDPRT_INLINE void dct2_1(row *x) {}

DDPRT_INLINE void dct3_1(row *x) {}

DDPRT_INLINE void dct4_1(row *x) {
    *x *= 0.70710678118654752F;
}

#define DEFINE_DCT(name, before, first_half, second_half, after, half)                                                 \
    DDPRT_INLINE void name(row *x) {                                                                                   \
        row halves[2 * (half)];                                                                                        \
        before(halves, x, half);                                                                                       \
        first_half(halves);                                                                                            \
        second_half(halves + (half));                                                                                  \
        after(x, halves, half);                                                                                        \
    }

/* The DCT-III is the DCT-II's transpose, and the DCT-IV is its own. */
#define DEFINE_DCTS(length, half)                                                                                      \
    DEFINE_DCT(dct2_##length, fold, dct2_##half, dct4_##half, interleave, half)                                        \
    DEFINE_DCT(dct3_##length, deinterleave, dct3_##half, dct4_##half, unfold, half)                                    \
    DEFINE_DCT(dct4_##length, rotate, dct2_##half, dct2_##half, join_rotated, half)

DEFINE_DCTS(2, 1)
DEFINE_DCTS(4, 2)
DEFINE_DCTS(8, 4)
DEFINE_DCTS(16, 8)
DEFINE_DCTS(32, 16)
DEFINE_DCT(dct2_64, fold, dct2_32, dct4_32, interleave, 32)
DEFINE_DCT(dct3_64, deinterleave, dct3_32, dct4_32, unfold, 32)

DDPRT_INLINE float scale_of(int k, int length) {
    return (float)sqrt((k == 0 ? 1.0 : 2.0) / length);
}

DDPRT_INLINE void transform(float *to, size_t to_stride, const float *from, size_t from_stride, int length,
                            bool inverse) {
    row x[LONGEST_FAST_DCT];
    EACH(i, 0, length) {
        x[i] = AT(from) * (inverse ? scale_of(i, length) : 1);
        from += from_stride;
    }
    switch (length) {
    case 8: inverse ? dct3_8(x) : dct2_8(x); break;
    case 16: inverse ? dct3_16(x) : dct2_16(x); break;
    case 32: inverse ? dct3_32(x) : dct2_32(x); break;
    default: inverse ? dct3_64(x) : dct2_64(x);
    }
    EACH(i, 0, length) {
        AT(to) = x[i] * (inverse ? 1 : scale_of(i, length));
        to += to_stride;
    }
}

#define TRANSFORM_CASE(length)                                                                                         \
    CASE(N, length,                                                                                                    \
         inverse ? transform(to, to_stride, from, from_stride, N, true)                                                \
                 : transform(to, to_stride, from, from_stride, N, false))

void ON_PATH(fast_dct)(float *to, size_t to_stride, const float *from, size_t from_stride, size_t length,
                       bool inverse) {
    switch (has_fast_dct(length) ? length : 0) {
        TRANSFORM_CASE(8);
        TRANSFORM_CASE(16);
        TRANSFORM_CASE(32);
        TRANSFORM_CASE(64);
    default: break;
    }
}
