/* The product of a matrix and a strip of two vectors' width, a few rows at a time in registers. It packs nothing, so it
 * suits the many small products whose operands a kernel has just laid out. */
#pragma once

#include "vector.h"

enum { STRIP = 2 * LANES, STRIP_ROWS = 6, LINE_FLOATS = 16 };

/* The rows whose sums fit in registers, which only a product with many rows gains from. */
#ifdef __AVX512F__
enum { MOST_STRIP_ROWS = 12 };
#else
enum { MOST_STRIP_ROWS = STRIP_ROWS };
#endif

/* c[i * c_row + j] = start[i * start_row + j] + the sum over k of a[i * a_row + k * a_step] * b[k * b_step + j], for j
 * up to STRIP. A NULL `start` is zeros. */
typedef struct {
    float *c;
    const float *start, *a, *b;
    size_t rows, depth, c_row, start_row, a_row, a_step, b_step;
} strip_product;

DDPRT_INLINE void multiply_rows(strip_product of, size_t top, size_t rows) {
    vector sums[MOST_STRIP_ROWS][2] = {0};
    const float *a = of.a + top * of.a_row, *b = of.b;
    /* With 16 registers there is one to spare, so unrolling this loop makes the compiler spill the sums. */
    for (const float *end = b + of.depth * of.b_step; b < end; a += of.a_step, b += of.b_step) {
        vector low = AT(b), high = AT(b + LANES);
        UNROLLED for (size_t i = 0; i < rows; i++) {
            sums[i][0] += a[i * of.a_row] * low;
            sums[i][1] += a[i * of.a_row] * high;
        }
    }
    float *c = of.c + top * of.c_row;
    UNROLLED for (size_t i = 0; i < rows; i++, c += of.c_row) {
        if (of.start) {
            sums[i][0] += AT(of.start + (top + i) * of.start_row);
            sums[i][1] += AT(of.start + (top + i) * of.start_row + LANES);
        }
        AT(c) = sums[i][0]; /* NOLINT(clang-analyzer-core.NullDereference): where `start` is c, it is never NULL. */
        AT(c + LANES) = sums[i][1];
    }
}

DDPRT_INLINE void multiply_strip(strip_product of) {
    size_t top = 0;
    /* Two rows are too few to keep the multipliers busy, so the last eight rows are split into four and four. */
    for (; top + STRIP_ROWS <= of.rows && of.rows - top != 8; top += STRIP_ROWS)
        multiply_rows(of, top, STRIP_ROWS);
    for (; top + 4 <= of.rows; top += 4)
        multiply_rows(of, top, 4);
    switch (of.rows - top) {
        CASE(ROWS, 1, multiply_rows(of, top, ROWS));
        CASE(ROWS, 2, multiply_rows(of, top, ROWS));
        CASE(ROWS, 3, multiply_rows(of, top, ROWS));
    default: break;
    }
}
