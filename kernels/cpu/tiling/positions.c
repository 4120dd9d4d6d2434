/* Kernels that lead to positions: within tiles, above a bound, and at random. */
#include <omp.h>
#include <stdlib.h>

#include "../bitset.h"
#include "entries.h"

DDPRT_INLINE bool has_bad_position(const void *positions, ddprt_dtype dtype, size_t count, size_t size) {
    int is_bad = 0;
    for (size_t i = 0; i < count; i++)
        is_bad |= (size_t)ddprt_load_integer(positions, dtype, i) >= size;
    return is_bad;
}

bool ON_PATH(check_tile_positions)(const ddprt_lookup *lookup, ddprt_tiling tiling, ddprt_stream *stream) {
    size_t count = lookup->picked * (lookup->shared ? 1 : ddprt_tile_count(tiling)), size = ddprt_tile_size(tiling);
    if (lookup->dtype == DDPRT_I32 ? !has_bad_position(lookup->positions, DDPRT_I32, count, size)
                                   : !has_bad_position(lookup->positions, DDPRT_I64, count, size))
        return true;
    size_t bad = 0;
    while ((size_t)ddprt_load_integer(lookup->positions, lookup->dtype, bad) < size)
        bad++;
    note_fault(stream, DDPRT_FAULT_POSITION, ddprt_load_integer(lookup->positions, lookup->dtype, bad), size);
    return false;
}

DDPRT_INLINE void locate_in_tile(int64_t *restrict offsets, ddprt_lookup lookup, ddprt_dtype dtype, size_t entries,
                                 size_t start, tile_layout layout) {
    for (size_t i = 0; i < lookup.picked; i++) {
        size_t position = (size_t)ddprt_load_integer(lookup.positions, dtype, entries + i);
        offsets[i] = (int64_t)(start + offset_in(layout, position));
    }
}

/* A fault on the CPU is an error at once, and so no offset is read after one. */
void ON_PATH(locate)(int64_t *offsets, const ddprt_lookup *lookup, ddprt_tiling tiling, ddprt_stream *stream) {
    if (!ON_PATH(check_tile_positions)(lookup, tiling, stream))
        return;
    size_t tiles = ddprt_tile_count(tiling), picked = lookup->picked;
    tile_layout layout = layout_of(tiling);
    THREADED(tiles * picked)
    for (size_t tile = 0; tile < tiles; tile++) {
        size_t start = ddprt_tile_start(tiling, tile), entries = lookup->shared ? 0 : tile * picked;
        if (lookup->dtype == DDPRT_I32)
            locate_in_tile(offsets + tile * picked, *lookup, DDPRT_I32, entries, start, layout);
        else
            locate_in_tile(offsets + tile * picked, *lookup, DDPRT_I64, entries, start, layout);
    }
}

static void mask_chunk(uint8_t *restrict mask, const float *restrict x, float bound, size_t count) {
    for (size_t i = 0; i < count; i++)
        mask[i] = !(fabsf(x[i]) <= bound);
}

void ON_PATH(mask_above)(uint8_t *mask, const float *x, const float *bound, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        mask_chunk(mask + first, x + first, *bound, least(CHUNK, count - first));
}

enum { TOGETHER = 256 };

/* The rounds are a long chain of multiplications, so a whole block takes each round together. Few values fall outside
 * the population, and those go on one by one. */
static void permute_block(uint32_t *restrict values, ddprt_permutation by, uint32_t first, uint32_t count) {
    uint32_t high[TOGETHER], low[TOGETHER], outside = 0;
    for (uint32_t i = 0; i < TOGETHER; i++)
        high[i] = (first + i) >> by.low_bits, low[i] = (first + i) & ((1U << by.low_bits) - 1);
    for (int round = 0; round < DDPRT_FEISTEL_ROUNDS; round += 2) {
        for (uint32_t i = 0; i < TOGETHER; i++)
            high[i] = ddprt_feistel_high(&by, high[i], low[i], by.keys[round]);
        for (uint32_t i = 0; i < TOGETHER; i++)
            low[i] = ddprt_feistel_low(&by, high[i], low[i], by.keys[round + 1]);
    }
    for (uint32_t i = 0; i < count; i++) {
        values[i] = high[i] << by.low_bits | low[i];
        outside |= values[i] >= by.population;
    }
    for (uint32_t i = 0; outside && i < count; i++)
        if (values[i] >= by.population)
            values[i] = ddprt_permuted(&by, values[i]);
}

static int compare_positions(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void draw_and_sort(int32_t *positions, const ddprt_permutation *by, size_t count) {
    for (size_t first = 0; first < count; first += TOGETHER)
        permute_block((uint32_t *)positions + first, *by, (uint32_t)first, (uint32_t)least(TOGETHER, count - first));
    qsort(positions, count, sizeof *positions, compare_positions);
}

enum { MOST_WORDS_EACH = 16, LISTED_WORDS = 32, MOST_SHARES = 4 };

static void mark_share(uint64_t *bitset, size_t words, const ddprt_permutation *by, size_t first, size_t end) {
    memset(bitset, 0, words * sizeof *bitset);
    for (; first < end; first += TOGETHER) {
        uint32_t values[TOGETHER], count = (uint32_t)least(TOGETHER, end - first);
        permute_block(values, *by, (uint32_t)first, count);
        for (uint32_t i = 0; i < count; i++)
            bitset[values[i] / 64] |= 1ULL << values[i] % 64;
    }
}

/* Unless the positions are very sparse, each thread marks its share in a bit set, and reading those sorts them. */
void ON_PATH(draw_positions)(int32_t *positions, const ddprt_permutation *by, size_t count, ddprt_stream *stream) {
    size_t words = divide_up(by->population, 64);
    if (words > MOST_WORDS_EACH * count) {
        draw_and_sort(positions, by, count);
        return;
    }
    size_t shares = count < THREADED_FROM ? 1 : least(omp_get_max_threads(), MOST_SHARES);
    uint64_t *bitsets = stream->scratch(stream, shares * words * sizeof *bitsets);
    if (!bitsets)
        return;
    THREADED(count)
    for (size_t share = 0; share < shares; share++)
        mark_share(bitsets + share * words, words, by, count * share / shares, count * (share + 1) / shares);
    for (size_t share = 1; share < shares; share++)
        for (size_t word = 0; word < words; word++)
            bitsets[word] |= bitsets[share * words + word];
    bool is_dense = count > 3 * words;
    for (size_t first = 0; first < words; first += LISTED_WORDS) {
        int32_t listed[LISTED_WORDS * 64 + LIST_SLACK];
        size_t found = 0;
        for (size_t word = first; word < least(first + LISTED_WORDS, words); word++)
            found += is_dense ? list_dense_bits(listed + found, bitsets[word], (int32_t)(word * 64))
                              : list_bits(listed + found, bitsets[word], (int32_t)(word * 64));
        memcpy(positions, listed, found * sizeof *listed);
        positions += found;
    }
}
