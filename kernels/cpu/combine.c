/* The arithmetic of a collective reduction. */
#include "path.h"

enum { BLOCK = 512 };

#define COMBINED(op, a, b)                                                                                             \
    ((op) == DDPRT_PRODUCT ? (a) * (b)                                                                                 \
     : (op) == DDPRT_MIN   ? ((((b) < (a)) | ((b) != (b))) ? (b) : (a))                                                \
     : (op) == DDPRT_MAX   ? ((((b) > (a)) | ((b) != (b))) ? (b) : (a))                                                \
                           : (a) + (b))

/* In f64, a sum cannot overflow on its way to a mean that the dtype holds, and it is rounded once. */
DDPRT_INLINE void combine_floats(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype,
                                 ddprt_reduction op, double divisor, size_t first, size_t count) {
    double running[BLOCK];
    for (size_t i = 0; i < count; i++)
        running[i] = ddprt_load_number(sources[0], dtype, first + i);
    for (int source = 1; source < source_count; source++) {
        const void *from = sources[source];
        for (size_t i = 0; i < count; i++) {
            double next = ddprt_load_number(from, dtype, first + i);
            running[i] = COMBINED(op, running[i], next);
        }
    }
    for (size_t i = 0; i < count; i++)
        ddprt_store_number(dst, dtype, first + i, running[i] / divisor);
}

DDPRT_INLINE void combine_integers(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype,
                                   ddprt_reduction op, size_t first, size_t count) {
    ddprt_binary binary = op == DDPRT_PRODUCT ? DDPRT_MUL
                          : op == DDPRT_MIN   ? DDPRT_MINIMUM
                          : op == DDPRT_MAX   ? DDPRT_MAXIMUM
                                              : DDPRT_ADD;
    int64_t running[BLOCK];
    for (size_t i = 0; i < count; i++)
        running[i] = ddprt_load_integer(sources[0], dtype, first + i);
    for (int source = 1; source < source_count; source++) {
        const void *from = sources[source];
        for (size_t i = 0; i < count; i++)
            running[i] = ddprt_binary_integer(binary, running[i], ddprt_load_integer(from, dtype, first + i), 1);
    }
    for (size_t i = 0; i < count; i++)
        ddprt_store_integer(dst, dtype, first + i, running[i]);
}

DDPRT_INLINE void combine_blocks(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype,
                                 ddprt_reduction op, double divisor, size_t count) {
    for (size_t first = 0; first < count; first += BLOCK)
        if (ddprt_is_integer(dtype))
            combine_integers(dst, sources, source_count, dtype, op, first, least(BLOCK, count - first));
        else
            combine_floats(dst, sources, source_count, dtype, op, divisor, first, least(BLOCK, count - first));
}

/* Halving is exact, so the mean of two values is rounded only once in f32. */
static void add_pair(float *dst, const float *a, const float *b, float scale, size_t count) {
    for (size_t i = 0; i < count; i++)
        dst[i] = scale * a[i] + scale * b[i];
}

/* Converts each block through f32, because the CPU has instructions for that. */
static void combine_halves(uint16_t *dst, const void *const *sources, int source_count, ddprt_dtype dtype,
                           double divisor, size_t count) {
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t width = least(BLOCK, count - first);
        float values[BLOCK];
        double running[BLOCK];
        ON_PATH(from_halves)(values, (const uint16_t *)sources[0] + first, dtype, 1, width);
        for (size_t i = 0; i < width; i++)
            running[i] = values[i];
        for (int source = 1; source < source_count; source++) {
            ON_PATH(from_halves)(values, (const uint16_t *)sources[source] + first, dtype, 1, width);
            for (size_t i = 0; i < width; i++)
                running[i] += values[i];
        }
        for (size_t i = 0; i < width; i++)
            values[i] = (float)(running[i] / divisor);
        ON_PATH(to_halves)(dst + first, dtype, values, 1, width);
    }
}

void ON_PATH(divide_sum)(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype, double divisor,
                         size_t count) {
    bool is_exact_pair = source_count == 2 && (divisor == 1 || divisor == 2);
    bool is_half = dtype == DDPRT_F16 || dtype == DDPRT_BF16;
    if (is_exact_pair && dtype == DDPRT_F32)
        add_pair(dst, sources[0], sources[1], (float)(1 / divisor), count);
    else if (is_exact_pair && is_half)
        ON_PATH(add_halves)(dst, sources[0], sources[1], dtype, (float)(1 / divisor), count);
    else if (is_half)
        combine_halves(dst, sources, source_count, dtype, divisor, count);
    else
        FOR_DTYPE(T, dtype, combine_blocks(dst, sources, source_count, T, DDPRT_SUM, divisor, count))
}

void ON_PATH(combine)(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype, ddprt_reduction op,
                      size_t count) {
    switch (op) {
        CASE(OP, DDPRT_PRODUCT, FOR_DTYPE(T, dtype, combine_blocks(dst, sources, source_count, T, OP, 1, count)));
        CASE(OP, DDPRT_MIN, FOR_DTYPE(T, dtype, combine_blocks(dst, sources, source_count, T, OP, 1, count)));
        CASE(OP, DDPRT_MAX, FOR_DTYPE(T, dtype, combine_blocks(dst, sources, source_count, T, OP, 1, count)));
    default: ON_PATH(divide_sum)(dst, sources, source_count, dtype, op == DDPRT_MEAN ? source_count : 1, count);
    }
}
