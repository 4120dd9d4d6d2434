/* The last pass. Most of a matrix goes by tiles, each read once for both the residual and the result; the edges, and
 * shapes that tiles do not suit, go by rows. Both add a value's terms in one order, so they give the same bits. */
#include "panel.h"
#include "vector.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { STREAMED_FROM = 256, LINE = 16, NEAREST_CACHE_COUNT = 4096, PACKED_COUNT = 8192, ARITHMETIC_BOUND_FROM = 9 };
enum { TILE_VECTORS = 4, TILE_COLUMNS = TILE_VECTORS * LANES, MOST_TILE_ROWS = 3 };

DDPRT_INLINE void store_one(float *out, float value, bool past_cache) {
#ifdef __AVX2__
    if (past_cache)
        _mm_stream_si32((int *)out, (int)ddprt_bits_of(value));
    else
#endif
        *out = value;
}

/* One row of an expansion. */
typedef struct {
    float *out;
    const float *m, *p, *q;
    size_t rank, stride, p_stride;
    size_t to_next_panel; /* whose rows are fetched while these, which are in cache, are written */
} expansion;

DDPRT_INLINE void expand_values(expansion of, size_t column, size_t end, bool past_cache) {
    for (; column < end; column++) {
        float sum = 0;
        for (size_t j = 0; j < of.rank; j++)
            sum += of.p[j * of.p_stride] * of.q[j * of.stride + column];
        store_one(of.out + column, of.m ? of.m[column] - sum : sum, past_cache);
    }
}

/* Returns the first column that it left. */
DDPRT_INLINE size_t expand_vectors(expansion of, size_t column, size_t end, int vectors, bool past_cache) {
    for (; column + (size_t)vectors * LANES <= end; column += (size_t)vectors * LANES) {
        vector sums[8] = {0};
        for (size_t j = 0; j < of.rank; j++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[v] += of.p[j * of.p_stride] * AT(of.q + j * of.stride + column + (size_t)v * LANES);
            }
        UNROLLED for (int v = 0; v < vectors; v++) {
            size_t at = column + (size_t)v * LANES;
            if (of.m)
                sums[v] = AT(of.m + at) - sums[v];
            if (!past_cache && v * LANES % LINE == 0)
                __builtin_prefetch(of.out + at + of.to_next_panel);
            store(of.out + at, &sums[v], past_cache);
        }
    }
    return column;
}

DDPRT_INLINE void expand_row(expansion of, size_t columns, bool past_cache) {
    /* A store past the cache must be aligned. */
    size_t first = past_cache ? least(columns, -((uintptr_t)of.out / sizeof(float)) % LANES) : 0;
    expand_values(of, 0, first, past_cache);
    size_t column = expand_vectors(of, first, columns, 8, past_cache);
    expand_values(of, expand_vectors(of, column, columns, 1, past_cache), columns, past_cache);
}

/* out = M - P Q', or P Q' if m is NULL. */
static void expand(float *out, const float *m, const float *p, const float *q, panel shape, bool past_cache) {
    for (size_t row = 0; row < shape.rows; row++) {
        size_t at = row * shape.stride;
        expansion of = {out + at,   m ? m + at : NULL, p + row,        q,
                        shape.rank, shape.stride,      shape.p_stride, shape.rows * shape.stride};
        if (past_cache && shape.columns >= STREAMED_FROM)
            expand_row(of, shape.columns, true);
        else
            expand_row(of, shape.columns, false);
    }
}

static panel_pass part_of(panel_pass of, size_t row, size_t column, size_t stride) {
    size_t at = row * stride + column;
    return (panel_pass){of.m + at,     of.residual ? of.residual + at : NULL,  of.p + row,
                        of.q + column, of.residual ? of.own_q + column : NULL, of.past_cache};
}

static void reconstruct_by_rows(panel_pass whole, panel shape) {
    size_t all_rows = shape.columns ? shape.rows : 0;
    for (size_t top = 0; top < all_rows; top += shape.rows) {
        panel_pass of = part_of(whole, top, 0, shape.stride);
        shape.rows = least(NEAREST_CACHE_COUNT / shape.columns + 1, all_rows - top);
        if (of.residual)
            expand(of.residual, of.m, of.p, of.own_q, shape, of.past_cache);
        expand(of.m, NULL, of.p, of.q, shape, of.past_cache && !of.residual);
    }
}

/* Lays a strip of Q out tile by tile. In place, its columns are often a power of two apart and evict each other. */
static void pack(float *packed, const float *q, panel strip) {
    for (size_t column = 0; column < strip.columns; column += TILE_COLUMNS)
        for (size_t j = 0; j < strip.rank; j++, packed += TILE_COLUMNS)
            memcpy(packed, q + j * strip.stride + column, TILE_COLUMNS * sizeof *q);
}

DDPRT_INLINE void expand_tile(float *out, const float *m, const float *p, const float *packed, panel shape, int rows,
                              bool subtracts, bool past_cache) {
    vector sums[MOST_TILE_ROWS][TILE_VECTORS] = {0};
    for (size_t j = 0; j < shape.rank; j++, packed += TILE_COLUMNS)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) UNROLLED for (int i = 0; i < rows; i++) {
            sums[i][v] += p[j * shape.p_stride + i] * AT(packed + (size_t)v * LANES);
        }
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        size_t at = i * shape.stride + (size_t)v * LANES;
        vector value = sums[i][v];
        if (subtracts)
            value = AT(m + at) - value;
        if (!past_cache && v * LANES % LINE == 0)
            __builtin_prefetch(out + at + rows * shape.stride, 1);
        store(out + at, &value, past_cache);
    }
}

/* `of.q` and `of.own_q` are packed. */
DDPRT_INLINE void reconstruct_tiles(panel_pass of, panel strip, int rows, bool past_cache) {
    for (size_t column = 0; column < strip.columns; column += TILE_COLUMNS) {
        float *m = of.m + column;
        size_t packed_at = column * strip.rank;
        if (of.residual) {
            expand_tile(of.residual + column, m, of.p, of.own_q + packed_at, strip, rows, true, past_cache);
            expand_tile(m, NULL, of.p, of.q + packed_at, strip, rows, false, false);
        } else {
            expand_tile(m, NULL, of.p, of.q + packed_at, strip, rows, false, past_cache);
        }
    }
}

DDPRT_INLINE void reconstruct_band(panel_pass of, panel strip, size_t rows, bool past_cache) {
    switch (rows) {
        CASE(R, 1, reconstruct_tiles(of, strip, R, past_cache));
        CASE(R, 2, reconstruct_tiles(of, strip, R, past_cache));
    default: reconstruct_tiles(of, strip, MOST_TILE_ROWS, past_cache);
    }
}

static void reconstruct_strip(panel_pass of, panel strip) {
    _Alignas(64) float packed[2][PACKED_COUNT / 2];
    pack(packed[0], of.q, strip);
    if (of.residual)
        pack(packed[1], of.own_q, strip);
    of.q = packed[0], of.own_q = packed[1];
    size_t most = strip.rank >= ARITHMETIC_BOUND_FROM ? MOST_TILE_ROWS : 2;
    for (size_t top = 0; top < strip.rows; top += most) {
        panel_pass rows = part_of(of, top, 0, strip.stride);
        if (of.past_cache)
            reconstruct_band(rows, strip, least(most, strip.rows - top), true);
        else
            reconstruct_band(rows, strip, least(most, strip.rows - top), false);
    }
}

static panel with_columns(panel shape, size_t columns) {
    shape.columns = columns;
    return shape;
}

void ON_PATH(panel_reconstruct)(panel_pass of, panel shape) {
    size_t width = PACKED_COUNT / 2 / shape.rank / TILE_COLUMNS * TILE_COLUMNS;
    bool rows_align = shape.stride % LINE == 0;
    /* Tiles can store past the cache only if all rows are aligned alike, and at a low rank that matters most. */
    if (width == 0 || shape.columns < (size_t)2 * TILE_COLUMNS ||
        (of.past_cache && !rows_align && shape.rank < ARITHMETIC_BOUND_FROM)) {
        reconstruct_by_rows(of, shape);
        return;
    }
    of.past_cache = of.past_cache && rows_align;
    size_t first = of.past_cache ? -((uintptr_t)(of.residual ? of.residual : of.m) / sizeof(float)) % LINE : 0;
    size_t end = first + (shape.columns - first) / TILE_COLUMNS * TILE_COLUMNS;
    for (size_t left = first; left < end; left += width)
        reconstruct_strip(part_of(of, 0, left, shape.stride), with_columns(shape, least(width, end - left)));
    reconstruct_by_rows(of, with_columns(shape, first));
    reconstruct_by_rows(part_of(of, 0, end, shape.stride), with_columns(shape, shape.columns - end));
}
