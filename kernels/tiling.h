/* The kernels for tiles, transforms and positions, under the rules of kernels.h. */
#pragma once

#include "fused.h"

/* An array seen as [down][height][across][width]: down x across tiles, in row-major order. Rows, columns and the lines
 * along any one dimension are tiles too. */
typedef struct {
    size_t down, height, across, width;
} ddprt_tiling;

DDPRT_INLINE size_t ddprt_tile_count(ddprt_tiling of) {
    return of.down * of.across;
}

DDPRT_INLINE size_t ddprt_tile_size(ddprt_tiling of) {
    return of.height * of.width;
}

/* The distance between a tile's rows. */
DDPRT_INLINE size_t ddprt_tile_stride(ddprt_tiling of) {
    return of.across * of.width;
}

DDPRT_INLINE size_t ddprt_tile_start(ddprt_tiling of, size_t tile) {
    return tile / of.across * of.height * ddprt_tile_stride(of) + tile % of.across * of.width;
}

/* The axes along a tile's columns, and along its rows. */
DDPRT_INLINE ddprt_axis ddprt_tile_axis(ddprt_tiling of, bool along_rows) {
    ddprt_axis columns = {of.down, of.height, ddprt_tile_stride(of)};
    ddprt_axis rows = {of.down * of.height * of.across, of.width, 1};
    return along_rows ? rows : columns;
}

/* How far from a tile's start its element `position` lies. */
DDPRT_INLINE size_t ddprt_tile_offset(ddprt_tiling of, size_t position) {
    if (of.height == 1)
        return position;
    return position / of.width * ddprt_tile_stride(of) + position % of.width;
}

/* A key in the order of ddprt_rank_key. It is signed, as SIMD comparisons are, and adding 1 never overflows it. */
DDPRT_INLINE int32_t ddprt_signed_key(float x, bool by_magnitude) {
    int32_t magnitude = (int32_t)(ddprt_bits_of(x) & 0x7fffffffU);
    magnitude = magnitude < 0x7f800001 ? magnitude : 0x7f800001;
    return !by_magnitude && x < 0 ? -magnitude : magnitude;
}

/* The sum of (|x| / reference) ^ p. The reference is the largest magnitude, so that no power overflows. */
enum { DDPRT_FOLD_POWERS = -1 };

/* Makes one f64 of each tile. Any NaN gives NaN, except that DDPRT_FOLD_NONZERO counts it. */
typedef struct {
    int kind;           /* DDPRT_FOLD_POWERS, or a sum, an extreme or a norm of fused.h; NORM_2 is of x - reference */
    bool has_reference; /* it is what `out` holds for the tile; otherwise it is 0 */
    bool takes_root;    /* after the division */
    double divisor, p;
} ddprt_tile_fold;

DDPRT_INLINE double ddprt_tile_fold_term(int kind, double x, double reference, double p) {
    if (kind == DDPRT_FOLD_POWERS)
        return pow(fabs(x) / reference, p);
    return ddprt_fold_term(kind, kind == DDPRT_FOLD_NORM_2 ? x - reference : x, 0);
}

DDPRT_INLINE double ddprt_tile_fold_finish(ddprt_tile_fold fold, double folded, double reference) {
    if (fold.kind == DDPRT_FOLD_POWERS)
        return reference > 0 && reference <= DBL_MAX ? reference * pow(folded, 1 / fold.p) : reference;
    return fold.takes_root ? sqrt(folded / fold.divisor) : folded / fold.divisor;
}

/* Entry [k][j] of the orthonormal DCT-II's matrix depends only on whether k is 0, and on this phase. */
DDPRT_INLINE size_t ddprt_dct_phase(size_t k, size_t j, size_t length) {
    return (2 * j + 1) * k % (4 * length);
}

DDPRT_INLINE float ddprt_dct_entry(bool is_first_row, size_t phase, size_t length) {
    double angle = 3.14159265358979323846 * (double)phase / (double)(2 * length);
    return (float)(sqrt((is_first_row ? 1.0 : 2.0) / (double)length) * cos(angle));
}

enum { DDPRT_FEISTEL_ROUNDS = 8 };

/* A keyed permutation of [0, population): a Feistel network on [0, highs) x [0, 2^low_bits), which is a little larger.
 * A result that falls outside goes through the network again (Black and Rogaway, 2002). */
typedef struct {
    uint32_t population, highs, low_bits, keys[DDPRT_FEISTEL_ROUNDS];
} ddprt_permutation;

DDPRT_INLINE uint32_t ddprt_feistel_hash(uint32_t half, uint32_t key) {
    uint32_t mixed = (half ^ key) * 0x9E3779B1U;
    return (mixed ^ mixed >> 15) * 0x85EBCA6BU;
}

/* The even rounds change the high half, and the odd rounds the low one. */
DDPRT_INLINE uint32_t ddprt_feistel_high(const ddprt_permutation *by, uint32_t high, uint32_t low, uint32_t key) {
    high += (ddprt_feistel_hash(low, key) >> 16) * by->highs >> 16;
    return high - by->highs < high ? high - by->highs : high; /* modulo `highs` */
}

DDPRT_INLINE uint32_t ddprt_feistel_low(const ddprt_permutation *by, uint32_t high, uint32_t low, uint32_t key) {
    return low ^ ddprt_feistel_hash(high, key) >> (32 - by->low_bits);
}

DDPRT_INLINE uint32_t ddprt_permuted(const ddprt_permutation *by, uint32_t x) {
    uint32_t high = x >> by->low_bits, low = x & ((1U << by->low_bits) - 1);
    do {
        for (int round = 0; round < DDPRT_FEISTEL_ROUNDS; round += 2) {
            high = ddprt_feistel_high(by, high, low, by->keys[round]);
            low = ddprt_feistel_low(by, high, low, by->keys[round + 1]);
        }
        x = high << by->low_bits | low;
    } while (x >= by->population);
    return x;
}

typedef struct ddprt_tiling_kernels {
    void (*fold_tiles)(double *out, const float *x, ddprt_tiling tiling, ddprt_tile_fold fold, ddprt_stream *stream);
    /* The kernel `binary`, with one value of y for each tile. */
    void (*broadcast)(float *x, ddprt_binary op, const float *y, float scale, ddprt_tiling tiling,
                      ddprt_stream *stream);
    /* The kernel `topk`, with a tile in place of a row. */
    void (*topk_tiles)(float *values, int32_t *positions, const float *x, ddprt_tiling tiling, size_t k,
                       bool by_magnitude, ddprt_stream *stream);
    /* Turns positions within the tiles into offsets in the array, [tile][picked]. A bad one faults, and becomes -1. The
     * lookup's axis is not read. */
    void (*locate)(int64_t *offsets, const ddprt_lookup *lookup, ddprt_tiling tiling, ddprt_stream *stream);
    /* Each element that positions pick in a tile becomes the mean of the values for it, which are summed in f64. The
     * lookup's axis is not read. */
    void (*scatter_mean)(float *x, const float *values, const ddprt_lookup *lookup, ddprt_tiling tiling,
                         ddprt_stream *stream);
    /* mask = !(|x| <= *bound) */
    void (*mask_above)(uint8_t *mask, const float *x, const float *bound, size_t count, ddprt_stream *stream);
    /* These are orthonormal. The length of a Hadamard transform is a power of two. */
    void (*dct)(float *x, ddprt_axis axis, bool inverse, ddprt_stream *stream);
    void (*dct_tiles)(float *x, ddprt_tiling tiling, bool inverse, ddprt_stream *stream); /* along both sides */
    void (*hadamard)(float *x, ddprt_axis axis, ddprt_stream *stream);
    /* The permutation's first `count` values, in ascending order. */
    void (*draw_positions)(int32_t *positions, const ddprt_permutation *by, size_t count, ddprt_stream *stream);
} ddprt_tiling_kernels;

/* clang-format off */
#define DDPRT_FOR_EACH_TILING_KERNEL(X) \
    X(fold_tiles) X(broadcast) X(topk_tiles) X(locate) X(scatter_mean) X(mask_above) X(dct) X(dct_tiles) X(hadamard) \
    X(draw_positions)
/* clang-format on */
