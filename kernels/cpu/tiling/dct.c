/* The DCT-II along an axis, and its inverse, on a strip of lines at a time. The matrix's even rows are symmetric and
 * its odd rows antisymmetric. So the differences of a line's two halves give its odd coefficients, and their sums
 * repeat the problem at half the length. That leaves a third of the multiplications. Short powers of two go
 * to fast_dct.c instead. */
#include <omp.h>

#include "../strip.h"
#include "../transpose.h"
#include "entries.h"
#include "fast_dct.h"

enum { SHORTEST_HALF = 4 };

typedef float strip_row[STRIP];

static bool is_halved(size_t length) {
    return length % 2 == 0 && length / 2 >= SHORTEST_HALF;
}

/* (a, b) becomes (a + b, b - a) for each row a of the first half and its mirror b. The inverse is its transpose. */
DDPRT_INLINE void butterflies(strip_row *rows, size_t length, bool inverse) {
    for (size_t row = 0; row < length / 2; row++)
        for (size_t i = 0; i < STRIP; i += LANES) {
            vector a = AT(rows[row] + i), b = AT(rows[length - 1 - row] + i);
            AT(rows[row] + i) = inverse ? a - b : a + b;
            AT(rows[length - 1 - row] + i) = inverse ? a + b : b - a;
        }
}

/* Links rows [first, first + count) of the folded lines with `count` coefficients, from `lowest` in steps of `step`. */
typedef struct {
    size_t first, count, lowest, step;
} band;

static void multiply_band(strip_row *to, strip_row *from, const float *matrix, size_t length, band of, bool inverse) {
    size_t by_coefficient = of.step * length, spaced = of.step * STRIP;
    multiply_strip((strip_product){.c = to[inverse ? of.first : of.lowest],
                                   .a = matrix + of.lowest * length + of.first,
                                   .b = from[inverse ? of.lowest : of.first],
                                   .rows = of.count,
                                   .depth = of.count,
                                   .c_row = inverse ? STRIP : spaced,
                                   .a_row = inverse ? 1 : by_coefficient,
                                   .a_step = inverse ? by_coefficient : 1,
                                   .b_step = inverse ? spaced : STRIP});
}

/* It overwrites `from` too. */
static void transform(strip_row *to, strip_row *from, const float *matrix, size_t length, bool inverse) {
    if (has_fast_dct(length)) {
        for (size_t i = 0; i < STRIP; i += LANES)
            ON_PATH(fast_dct)(to[0] + i, STRIP, from[0] + i, STRIP, length, inverse);
        return;
    }
    size_t left = length, step = 1;
    for (; is_halved(left); left /= 2, step *= 2) {
        if (!inverse)
            butterflies(from, left, false);
        multiply_band(to, from, matrix, length, (band){left / 2, left / 2, step, 2 * step}, inverse);
    }
    multiply_band(to, from, matrix, length, (band){0, left, 0, step}, inverse);
    for (left *= 2; inverse && left <= length; left *= 2)
        butterflies(to, left, true);
}

static void fill_matrix(float *matrix, float *by_phase, size_t length) {
    by_phase[0] = ddprt_dct_entry(false, 0, length);
    for (size_t phase = 1; phase <= 2 * length; phase++)
        by_phase[phase] = by_phase[4 * length - phase] = ddprt_dct_entry(false, phase, length);
    float first_row = ddprt_dct_entry(true, 0, length);
    for (size_t k = 0; k < length; k++)
        for (size_t j = 0, phase = k; j < length; j++) {
            matrix[k * length + j] = k == 0 ? first_row : by_phase[phase];
            phase += phase + 2 * k < 4 * length ? 2 * k : 2 * k - 4 * length;
        }
}

DDPRT_INLINE void copy_rows(float *dst, size_t dst_stride, const float *src, size_t src_stride, size_t rows,
                            size_t width) {
    for (size_t row = 0; row < rows; row++)
        if (width == STRIP)
            memcpy(dst + row * dst_stride, src + row * src_stride, sizeof(strip_row));
        else
            memcpy(dst + row * dst_stride, src + row * src_stride, width * sizeof *dst);
}

/* Along the last dimension a strip is of neighbouring lines, transposed. Otherwise it is of neighbouring columns. */
static void transform_strip(float *x, ddprt_axis axis, size_t strip, strip_row *in, strip_row *out, const float *matrix,
                            bool inverse) {
    size_t length = axis.length, strips = divide_up(axis.inner, STRIP), left = strip % strips * STRIP;
    size_t width = least(STRIP, axis.inner == 1 ? axis.outer - strip * STRIP : axis.inner - left);
    x += axis.inner == 1 ? strip * STRIP * length : strip / strips * length * axis.inner + left;
    if (width < STRIP)
        memset(in, 0, length * sizeof *in);
    if (axis.inner == 1)
        transpose_floats(in[0], STRIP, x, length, width, length);
    else
        copy_rows(in[0], STRIP, x, axis.inner, length, width);
    for (size_t row = 0; row < length; row++) /* the next strip arrives while this one is multiplied */
        for (size_t i = 0; i < STRIP; i += LINE_FLOATS)
            __builtin_prefetch(x + i + (axis.inner == 1 ? (length + row) * STRIP : row * axis.inner + STRIP), 0, 2);
    transform(out, in, matrix, length, inverse);
    if (axis.inner == 1)
        transpose_floats(x, length, out[0], STRIP, length, width);
    else
        copy_rows(x, axis.inner, out[0], STRIP, length, width);
}

void ON_PATH(dct)(float *x, ddprt_axis axis, bool inverse, ddprt_stream *stream) {
    size_t length = axis.length, count = axis.outer * length * axis.inner;
    size_t strips = axis.inner == 1 ? divide_up(axis.outer, STRIP) : axis.outer * divide_up(axis.inner, STRIP);
    size_t shares = count < THREADED_FROM ? 1 : least(strips, omp_get_max_threads());
    strip_row *buffers = stream->scratch(stream, (shares * 2 * STRIP + length + 4) * length * sizeof(float));
    if (!buffers)
        return;
    float *matrix = buffers[shares * 2 * length];
    if (!has_fast_dct(length))
        fill_matrix(matrix, matrix + length * length, length);
    THREADED(count)
    for (size_t share = 0; share < shares; share++) {
        strip_row *own = buffers + share * 2 * length;
        for (size_t strip = strips * share / shares; strip < strips * (share + 1) / shares; strip++)
            transform_strip(x, axis, strip, own, own + length, matrix, inverse);
    }
}
