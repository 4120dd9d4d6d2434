/* Sums, extremes and norms. */
#include "path.h"

/* The number of independent accumulators. All vector paths keep the same number, so they add in the same order. */
enum { WIDTH = DDPRT_LANES == 1 ? 1 : 32 };

typedef enum { SUM, LEAST, GREATEST, DOT, ABSOLUTE_SUM, ABSOLUTE_GREATEST, NONZERO, POWER_SUM } fold;

DDPRT_INLINE double start_of(fold kind) {
    return kind == LEAST ? INFINITY : kind == GREATEST ? -INFINITY : 0;
}

DDPRT_INLINE double merge(fold kind, double a, double b) {
    if (kind == LEAST)
        return ((b < a) | (b != b)) ? b : a;
    if (kind == GREATEST || kind == ABSOLUTE_GREATEST)
        return ((b > a) | (b != b)) ? b : a;
    return a + b;
}

typedef struct {
    const void *x, *y;
    double p, unit; /* POWER_SUM is of |x / unit| ^ p */
} terms;

DDPRT_INLINE double term(fold kind, terms of, ddprt_dtype dtype, size_t i) {
    double x = ddprt_load_number(of.x, dtype, i);
    switch (kind) {
    case DOT: return x * ddprt_load_number(of.y, dtype, i);
    case ABSOLUTE_SUM:
    case ABSOLUTE_GREATEST: return fabs(x);
    case NONZERO: return x != 0 ? 1.0 : 0.0;
    case POWER_SUM: return pow(fabs(x) / of.unit, of.p);
    default: return x;
    }
}

DDPRT_INLINE double fold_loop(fold kind, terms of, ddprt_dtype dtype, size_t first, size_t end) {
    double running[WIDTH], result = start_of(kind);
    for (size_t lane = 0; lane < WIDTH; lane++)
        running[lane] = result;
    size_t i = first;
    for (; i + WIDTH <= end; i += WIDTH)
        for (size_t lane = 0; lane < WIDTH; lane++)
            running[lane] = merge(kind, running[lane], term(kind, of, dtype, i + lane));
    for (size_t lane = 0; lane < WIDTH; lane++)
        result = merge(kind, result, running[lane]);
    for (; i < end; i++)
        result = merge(kind, result, term(kind, of, dtype, i));
    return result;
}

static double fold_chunk(fold kind, terms of, ddprt_dtype dtype, size_t first, size_t end) {
    if (dtype == DDPRT_U8 && (kind == NONZERO || kind == SUM)) {
        uint32_t nonzero = 0, sum = 0;
        for (size_t i = first; i < end; i++) {
            nonzero += ((const uint8_t *)of.x)[i] != 0;
            sum += ((const uint8_t *)of.x)[i];
        }
        return kind == SUM ? sum : nonzero;
    }
    switch (dtype == DDPRT_F32 ? kind : POWER_SUM) {
        CASE(K, SUM, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, LEAST, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, GREATEST, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, DOT, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, ABSOLUTE_SUM, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, ABSOLUTE_GREATEST, return fold_loop(K, of, DDPRT_F32, first, end));
        CASE(K, NONZERO, return fold_loop(K, of, DDPRT_F32, first, end));
    default: return fold_loop(kind, of, dtype, first, end);
    }
}

double ON_PATH(dot)(const float *x, const float *y, size_t count) {
    return fold_chunk(DOT, (terms){.x = x, .y = y}, DDPRT_F32, 0, count);
}

static double fold_all(fold kind, terms of, ddprt_dtype dtype, size_t count, double *partials) {
    size_t chunks = (count + CHUNK - 1) / CHUNK;
    THREADED(count)
    for (size_t chunk = 0; chunk < chunks; chunk++)
        partials[chunk] = fold_chunk(kind, of, dtype, chunk * CHUNK, least((chunk + 1) * CHUNK, count));
    double result = start_of(kind);
    for (size_t chunk = 0; chunk < chunks; chunk++)
        result = merge(kind, result, partials[chunk]);
    return result;
}

static double norm(const void *x, ddprt_dtype dtype, double p, size_t count, double *partials) {
    terms of = {.x = x, .y = x, .p = p};
    if (p == 0 || p == 1)
        return fold_all(p == 0 ? NONZERO : ABSOLUTE_SUM, of, dtype, count, partials);
    if (p == 2)
        return sqrt(fold_all(DOT, of, dtype, count, partials));
    /* Dividing by the largest magnitude keeps the powers from overflowing. */
    of.unit = fold_all(ABSOLUTE_GREATEST, of, dtype, count, partials);
    if (isinf(p) || of.unit == 0 || !isfinite(of.unit))
        return of.unit;
    return of.unit * pow(fold_all(POWER_SUM, of, dtype, count, partials), 1 / p);
}

void ON_PATH(statistic)(double *out, ddprt_statistic op, const void *x, const void *y, ddprt_dtype dtype, double p,
                        size_t count, ddprt_stream *stream) {
    double *partials = stream->scratch(stream, (count / CHUNK + 1) * sizeof(double));
    if (!partials)
        return;
    terms of = {.x = x, .y = y};
    switch (op) {
    case DDPRT_STAT_SUM: *out = fold_all(SUM, of, dtype, count, partials); break;
    case DDPRT_STAT_MEAN: *out = fold_all(SUM, of, dtype, count, partials) / (double)count; break;
    case DDPRT_STAT_MIN: *out = fold_all(LEAST, of, dtype, count, partials); break;
    case DDPRT_STAT_MAX: *out = fold_all(GREATEST, of, dtype, count, partials); break;
    case DDPRT_STAT_DOT: *out = fold_all(DOT, of, dtype, count, partials); break;
    case DDPRT_STAT_NORM: *out = norm(x, dtype, p, count, partials); break;
    }
}

enum { STRIP = 256, ROWS_TOGETHER = 8 };

/* Each sum stays in a register for all the rows, which are read side by side. */
DDPRT_INLINE void add_rows(double *restrict sums, const float *x, size_t stride, size_t rows, size_t width) {
    for (size_t i = 0; i < width; i++)
#pragma GCC unroll 8
        for (size_t row = 0; row < rows; row++)
            sums[i] += x[row * stride + i];
}

static void sum_strip(float *out, const float *x, ddprt_axis axis, size_t width, bool accumulate) {
    double sums[STRIP];
    for (size_t i = 0; i < width; i++)
        sums[i] = accumulate ? out[i] : 0;
    if (axis.inner == 1 && width == 1) {
        sums[0] += fold_chunk(SUM, (terms){.x = x}, DDPRT_F32, 0, axis.length);
    } else {
        size_t along = 0;
        for (; along + ROWS_TOGETHER <= axis.length; along += ROWS_TOGETHER)
            add_rows(sums, x + along * axis.inner, axis.inner, ROWS_TOGETHER, width);
        for (; along < axis.length; along++)
            add_rows(sums, x + along * axis.inner, axis.inner, 1, width);
    }
    for (size_t i = 0; i < width; i++)
        out[i] = (float)sums[i];
}

void ON_PATH(sum_along)(float *out, const float *x, ddprt_axis axis, bool accumulate, ddprt_stream *stream) {
    size_t strips = (axis.inner + STRIP - 1) / STRIP;
    THREADED(axis.outer * axis.length * axis.inner)
    for (size_t task = 0; task < axis.outer * strips; task++) {
        size_t outer = task / strips, left = task % strips * STRIP;
        sum_strip(out + outer * axis.inner + left, x + outer * axis.length * axis.inner + left, axis,
                  least(STRIP, axis.inner - left), accumulate);
    }
}
