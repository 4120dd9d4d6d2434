#pragma once

#include "../path.h"
#include "tiling.h"

#define DECLARE_TILING_KERNEL(name) __typeof__(*ddprt_cpu.kernels.tiling->name) ON_PATH(name);
DDPRT_FOR_EACH_TILING_KERNEL(DECLARE_TILING_KERNEL)

DDPRT_INLINE size_t divide_up(size_t count, size_t unit) {
    return (count + unit - 1) / unit;
}

DDPRT_INLINE size_t round_up(size_t count, size_t unit) {
    return divide_up(count, unit) * unit;
}

/* A tile has more rows than the hardware follows. So a kernel fetches the next tile's itself, one at a time, spread
 * over its work on this one. */
typedef struct {
    const float *row;
    size_t stride, width, rows;
} upcoming;

DDPRT_INLINE upcoming tile_after(const float *x, ddprt_tiling tiling, size_t tile) {
    if (tiling.height == 1 || tile + 1 == ddprt_tile_count(tiling))
        return (upcoming){0};
    return (upcoming){x + ddprt_tile_start(tiling, tile + 1), ddprt_tile_stride(tiling), tiling.width, tiling.height};
}

DDPRT_INLINE void fetch_row(upcoming *next) {
    if (next->rows == 0)
        return;
    for (size_t i = 0; i < next->width; i += 64 / sizeof(float))
        __builtin_prefetch(next->row + i, 0, 2);
    __builtin_prefetch(next->row + next->width - 1, 0, 2); /* a row need not start where a cache line does */
    next->rows--;
    next->row += next->rows > 0 ? next->stride : 0;
}

/* For ddprt_tile_offset with no division. A position's row is position * reciprocal >> 40, unless `reciprocal` is 0. */
typedef struct {
    size_t width, gap;
    uint64_t reciprocal;
} tile_layout;

enum { RECIPROCAL_BITS = 40 };

/* The product is exact while position * width is under 2^40, and fits while the position is under 2^24. */
DDPRT_INLINE tile_layout layout_of(ddprt_tiling tiling) {
    if (tiling.height <= 1 || tiling.width == 0 || tiling.across == 1)
        return (tile_layout){1, 0, 1}; /* its elements have no gaps */
    bool is_small = ddprt_tile_size(tiling) <= 1U << RECIPROCAL_BITS / 2;
    return (tile_layout){tiling.width, ddprt_tile_stride(tiling) - tiling.width,
                         is_small ? (1ULL << RECIPROCAL_BITS) / tiling.width + 1 : 0};
}

DDPRT_INLINE size_t offset_in(tile_layout of, size_t position) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): layout_of gives no width of 0 */
    return position + (of.reciprocal ? position * of.reciprocal >> RECIPROCAL_BITS : position / of.width) * of.gap;
}

/* Whether all of the lookup's positions lie in a tile. It reports the first that does not. */
bool ON_PATH(check_tile_positions)(const ddprt_lookup *lookup, ddprt_tiling tiling, ddprt_stream *stream);
