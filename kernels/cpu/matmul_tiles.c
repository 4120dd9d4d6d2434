/* Products whose sums run in one order, whatever the CPU and the number of threads; oneDNN's order depends on both. Of
 * a symmetric product only the lower triangle is computed, for which oneDNN has no call. */
#include "products.h"
#include "strip.h"
#include "transpose.h"

#include <omp.h>

/* A thread takes a square tile of c. A strip of b stays in the first-level cache, and the tile's rows of a and its sums
 * in the second. The padding keeps those rows out of each other's cache sets. */
enum { SMALLEST_TILE = 64, LARGEST_TILE = 256, DEPTH = 192, PADDED_DEPTH = DEPTH + LINE_FLOATS };
enum { THREADED_PRODUCT = 1 << 21 };

typedef struct {
    size_t top, bottom, left, right;
} tile;

/* Copies the columns from `first` of the tile's rows of a, as [row][PADDED_DEPTH]. */
static void pack_rows(float *packed, const ddprt_product *of, tile at, size_t first, size_t depth) {
    if (of->a_transposed)
        transpose_floats(packed, PADDED_DEPTH, of->a + first * of->m + at.top, of->m, depth, at.bottom - at.top);
    else
        for (size_t row = at.top; row < at.bottom; row++, packed += PADDED_DEPTH)
            memcpy(packed, of->a + row * of->k + first, depth * sizeof(float));
}

/* Copies the rows from `first` of a strip of b, as [depth][STRIP]. */
static void pack_strip(float *packed, const ddprt_product *of, size_t left, size_t first, size_t depth) {
    size_t columns = least(STRIP, of->n - left);
    if (columns < STRIP)
        memset(packed, 0, depth * STRIP * sizeof(float));
    if (of->b_transposed)
        transpose_floats(packed, STRIP, of->b + left * of->k + first, of->k, columns, depth);
    else if (columns == STRIP) /* a constant size makes the copy two vector moves */
        for (size_t row = 0; row < depth; row++)
            memcpy(packed + row * STRIP, of->b + (first + row) * of->n + left, STRIP * sizeof(float));
    else
        for (size_t row = 0; row < depth; row++)
            memcpy(packed + row * STRIP, of->b + (first + row) * of->n + left, columns * sizeof(float));
}

static void write_tile(const ddprt_product *of, tile at, const float *sums, size_t sums_row) {
    float alpha = of->alpha, beta = of->beta;
    for (size_t row = at.top; row < at.bottom; row++, sums += sums_row) {
        float *out = of->c + row * of->n + at.left;
        size_t count = (of->symmetric ? least(at.right, row + 1) : at.right) - at.left;
        for (size_t i = 0; i < count; i++)
            out[i] = beta == 0 ? alpha * sums[i] : alpha * sums[i] + beta * out[i];
    }
}

static void mirror_tile(float *c, size_t side, tile at) {
    for (size_t left = at.left; left < at.right; left += TRANSPOSED_TILE) {
        size_t right = least(left + TRANSPOSED_TILE, at.right), top = at.top > left ? at.top : right;
        for (size_t row = left; row < right && at.top <= left; row++)
            for (size_t column = row + 1; column < right; column++)
                c[row * side + column] = c[column * side + row];
        if (top < at.bottom)
            transpose_floats(c + left * side + top, side, c + top * side + left, side, at.bottom - top, right - left);
    }
}

/* Rows of memory, as a strip of b lies there. */
typedef struct {
    const float *first;
    size_t rows, floats, stride;
} region;

static region strip_in_b(const ddprt_product *of, size_t left, size_t first) {
    if (first == of->k)
        return (region){0};
    size_t columns = least(STRIP, of->n - left), depth = least(DEPTH, of->k - first);
    return of->b_transposed ? (region){of->b + left * of->k + first, columns, depth, of->k}
                            : (region){of->b + first * of->n + left, depth, columns, of->n};
}

/* The next strip's rows lie too far apart for the hardware to prefetch, so a few are asked for after each few rows. */
DDPRT_INLINE void multiply_and_prefetch(strip_product of, region next) {
    size_t top = 0;
    for (size_t row = 0; top + MOST_STRIP_ROWS <= of.rows && of.rows - top != 8; top += MOST_STRIP_ROWS) {
        for (; row < next.rows && row * of.rows < (top + 2 * MOST_STRIP_ROWS) * next.rows; row++)
            for (size_t i = 0; i < next.floats; i += LINE_FLOATS)
                __builtin_prefetch(next.first + row * next.stride + i, 0, 2);
        multiply_rows(of, top, MOST_STRIP_ROWS);
    }
    of.a += top * of.a_row;
    of.c += top * of.c_row;
    of.start = of.start ? of.c : NULL;
    of.rows -= top;
    multiply_strip(of);
}

static size_t scratch_floats(size_t side) {
    return side * (PADDED_DEPTH + side + LINE_FLOATS);
}

static void multiply_tile(const ddprt_product *of, tile at, size_t side, float *scratch) {
    float *rows = scratch, *sums = scratch + side * PADDED_DEPTH;
    size_t sums_row = side + LINE_FLOATS;
    for (size_t first = 0; first < of->k; first += DEPTH) {
        size_t depth = least(DEPTH, of->k - first);
        pack_rows(rows, of, at, first, depth);
        for (size_t left = at.left; left < at.right; left += STRIP) {
            _Alignas(64) float strip[DEPTH * STRIP];
            size_t skipped = of->symmetric && left > at.top ? left - at.top : 0;
            float *of_strip = sums + skipped * sums_row + (left - at.left);
            pack_strip(strip, of, left, first, depth);
            bool is_last = left + STRIP >= at.right;
            multiply_and_prefetch((strip_product){.c = of_strip,
                                                  .start = first ? of_strip : NULL,
                                                  .a = rows + skipped * PADDED_DEPTH,
                                                  .b = strip,
                                                  .rows = at.bottom - at.top - skipped,
                                                  .depth = depth,
                                                  .c_row = sums_row,
                                                  .start_row = sums_row,
                                                  .a_row = PADDED_DEPTH,
                                                  .a_step = 1,
                                                  .b_step = STRIP},
                                  is_last ? strip_in_b(of, at.left, first + depth)
                                          : strip_in_b(of, left + STRIP, first));
        }
    }
    write_tile(of, at, sums, sums_row);
    if (of->symmetric)
        mirror_tile(of->c, of->n, at);
}

static size_t tiles_along(size_t length, size_t side) {
    return (length + side - 1) / side;
}

void ON_PATH(multiply_by_tiles)(const ddprt_product *product, ddprt_stream *stream) {
    size_t batch = product->batch, m = product->m, n = product->n, side = LARGEST_TILE;
    size_t threads = batch * m * n * product->k < THREADED_PRODUCT ? 1 : omp_get_max_threads();
    while (threads > 1 && side > SMALLEST_TILE && batch * tiles_along(m, side) * tiles_along(n, side) < 4 * threads)
        side /= 2;
    float *scratch = stream->scratch(stream, threads * scratch_floats(side) * sizeof(float));
    if (!scratch)
        return;
    size_t across = tiles_along(n, side), each = tiles_along(m, side) * across;
#pragma omp parallel for schedule(dynamic) if (threads > 1)
    for (size_t index = 0; index < batch * each; index++) {
        size_t top = index % each / across * side, left = index % across * side;
        tile at = {top, least(top + side, m), left, least(left + side, n)};
        ddprt_product one = ddprt_one_product(*product, index / each);
        if (left <= top || !product->symmetric)
            multiply_tile(&one, at, side, scratch + omp_get_thread_num() * scratch_floats(side));
    }
}
