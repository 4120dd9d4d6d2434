/* Top-k of tiles and short rows, which fit in the cache. The k-th largest of some groups' maxima is a bound that at
 * least k values reach. Those are listed, and a bisection of vector counts finds the threshold among them. */
#include <omp.h>

#include "../bitset.h"
#include "entries.h"

enum { WORD = 64, PADDING = 16, FEW = 8, FEW_ROWS = 256, NO_KEY = INT32_MIN };

DDPRT_INLINE uint64_t word_over(const int32_t *keys, int32_t bound) {
    uint64_t bits = 0;
#pragma GCC unroll 4
    for (int i = 0; i < WORD; i += PADDING)
        bits |= bits_over(keys + i, bound) << i;
    return bits;
}

/* The keys are padded. */
DDPRT_INLINE size_t count_over(const int32_t *keys, size_t count, int32_t bound) {
    size_t over = 0;
    for (size_t i = 0; i < count; i += PADDING)
        over += __builtin_popcountll(bits_over(keys + i, bound));
    return over;
}

DDPRT_INLINE void pad(int32_t *keys, size_t count) {
    for (size_t i = 0; i < WORD; i++)
        keys[count + i] = NO_KEY;
}

/* Returns a bound that from k to k + slack keys reach, or else the k-th largest. It pads the keys. */
static int32_t threshold_of(int32_t *keys, size_t count, size_t k, size_t slack) {
    pad(keys, count);
    int32_t low = INT32_MAX, high = NO_KEY;
    for (size_t i = 0; i < round_up(count, PADDING); i++) {
        int32_t or_last = (int32_t)((uint32_t)keys[i] - 1); /* the padding wraps round, out of the way */
        low = or_last < low ? or_last : low;
        high = keys[i] > high ? keys[i] : high;
    }
    low++;
    for (size_t reaching = count; reaching - k > slack && low < high;) {
        int32_t middle = (int32_t)(((int64_t)low + high + 1) >> 1);
        reaching = count_over(keys, count, middle - 1);
        int32_t is_low = -(int32_t)(reaching >= k); /* a mask, since a branch here cannot be predicted */
        low = (middle & is_low) | (low & ~is_low);
        high = (high & is_low) | ((middle - 1) & ~is_low);
    }
    return low;
}

/* Each array has room for a tile, and for a word of padding. */
typedef struct {
    int32_t *keys, *listed, *listed_keys;
} workspace;

DDPRT_INLINE void load_row(int32_t *restrict keys, const float *restrict row, size_t width, bool by_magnitude) {
    if (by_magnitude)
        for (size_t i = 0; i < width; i++)
            keys[i] = ddprt_signed_key(row[i], true);
    else
        for (size_t i = 0; i < width; i++)
            keys[i] = ddprt_signed_key(row[i], false);
}

static void load_keys(int32_t *keys, const float *tile, ddprt_tiling tiling, bool by_magnitude, upcoming *next) {
    for (size_t row = 0; row < tiling.height; row++, keys += tiling.width, tile += ddprt_tile_stride(tiling)) {
        if (row % 2 == 0)
            fetch_row(next);
        if (tiling.width == WORD) /* the usual width is worth a loop with no tests */
            load_row(keys, tile, WORD, by_magnitude);
        else
            load_row(keys, tile, tiling.width, by_magnitude);
    }
}

DDPRT_INLINE int32_t larger(int32_t a, int32_t b) {
    return a > b ? a : b;
}

/* A bound that k or more of the keys reach. */
static int32_t bound_of(int32_t *maxima, const int32_t *keys, size_t count, size_t k) {
    /* An odd number of vectors, so that a group does not stay in one column. */
    size_t groups = round_up(2 * k, PADDING) | PADDING, last = count - groups;
    if (2 * groups > count)
        return NO_KEY + 1;
    last -= last % groups;
    for (size_t first = 0; first <= last; first += 4 * groups) {
        const int32_t *a = keys + first, *b = keys + least(first + groups, last);
        const int32_t *c = keys + least(first + 2 * groups, last), *d = keys + least(first + 3 * groups, last);
        const int32_t *so_far = first == 0 ? a : maxima;
#pragma omp simd
        for (size_t i = 0; i < (groups & -(size_t)PADDING); i++)
            maxima[i] = larger(so_far[i], larger(larger(a[i], b[i]), larger(c[i], d[i])));
    }
    return threshold_of(maxima, groups, k, k / 8);
}

static size_t list_reaching(workspace in, size_t count, int32_t bound, upcoming *next) {
    size_t listed = 0;
    pad(in.keys, count);
    for (size_t first = 0; first < count; first += WORD) {
        if (first / WORD % 2 == 0)
            fetch_row(next);
        listed += list_bits(in.listed + listed, word_over(in.keys + first, bound - 1), (int32_t)first);
    }
    for (size_t i = 0; i < listed; i++)
        in.listed_keys[i] = in.keys[in.listed[i]];
    return listed;
}

static void select_keys(int32_t *positions, workspace in, size_t count, size_t k, upcoming *next) {
    size_t listed = list_reaching(in, count, bound_of(in.listed, in.keys, count, k), next);
    int32_t threshold = threshold_of(in.listed_keys, listed, k, 0);
    size_t ties = k - count_over(in.listed_keys, listed, threshold);
    for (size_t first = 0; first < listed; first += WORD) {
        uint64_t taken = word_over(in.listed_keys + first, threshold);
        for (uint64_t tied = word_over(in.listed_keys + first, threshold - 1) & ~taken; tied && ties > 0; ties--) {
            taken |= tied & -tied;
            tied &= tied - 1;
        }
        for (; taken; taken &= taken - 1)
            *positions++ = in.listed[first + __builtin_ctzll(taken)];
    }
}

/* In rows of a few values it is quicker to count those that beat each one. */
DDPRT_INLINE void select_by_rank(float *values, int32_t *positions, const float *x, size_t rows, size_t length,
                                 size_t k, bool by_magnitude) {
    int32_t all_keys[FEW_ROWS * FEW] = {0};
    load_row(all_keys, x, rows * length, by_magnitude);
    for (size_t row = 0; row < rows; row++, x += length, values += k, positions += k) {
        int32_t *keys = all_keys + row * length, chosen[FEW] = {0};
        size_t taken = 0;
#pragma GCC unroll 8
        for (size_t i = 0; i < length; i++) {
            uint32_t better = 0;
#pragma GCC unroll 8
            for (size_t other = 0; other < length; other++)
                better += other < i ? keys[other] >= keys[i] : keys[other] > keys[i];
            chosen[taken] = (int32_t)i;
            taken += better < k;
        }
        for (size_t i = 0; i < length && i < k; i++)
            positions[i] = chosen[i], values[i] = x[chosen[i]];
    }
}

static void topk_of_few(float *values, int32_t *positions, const float *x, size_t rows, size_t length, size_t k,
                        bool by_magnitude) {
    THREADED(rows * length)
    for (size_t row = 0; row < rows; row += FEW_ROWS) {
        size_t count = least(FEW_ROWS, rows - row), first = row * k;
        switch (length) {
            CASE(N, 4, select_by_rank(values + first, positions + first, x + row * N, count, N, k, by_magnitude));
            CASE(N, 8, select_by_rank(values + first, positions + first, x + row * N, count, N, k, by_magnitude));
        default:
            select_by_rank(values + first, positions + first, x + row * length, count, least(length, FEW), k,
                           by_magnitude);
        }
    }
}

void ON_PATH(topk_tiles)(float *values, int32_t *positions, const float *x, ddprt_tiling tiling, size_t k,
                         bool by_magnitude, ddprt_stream *stream) {
    size_t tiles = ddprt_tile_count(tiling), size = ddprt_tile_size(tiling), room = round_up(size, WORD) + WORD;
    if (tiling.height == 1 && size <= FEW) {
        topk_of_few(values, positions, x, tiles, size, k, by_magnitude);
        return;
    }
    size_t shares = tiles * size < THREADED_FROM ? 1 : least(tiles, omp_get_max_threads());
    int32_t *scratch = stream->scratch(stream, shares * 3 * room * sizeof *scratch);
    if (!scratch)
        return;
    tile_layout layout = layout_of(tiling);
    THREADED(tiles * size)
    for (size_t share = 0; share < shares; share++) {
        int32_t *own = scratch + share * 3 * room;
        workspace in = {own, own + room, own + 2 * room};
        for (size_t tile = tiles * share / shares; tile < tiles * (share + 1) / shares; tile++) {
            const float *start = x + ddprt_tile_start(tiling, tile);
            upcoming next = tile_after(x, tiling, tile);
            load_keys(in.keys, start, tiling, by_magnitude, &next);
            select_keys(positions + tile * k, in, size, k, &next);
            for (size_t i = tile * k; i < (tile + 1) * k; i++)
                values[i] = start[offset_in(layout, positions[i])];
        }
    }
}
