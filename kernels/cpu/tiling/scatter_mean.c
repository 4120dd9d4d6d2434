/* The mean of the values that share a position. In a tile that has more positions than picks, the last pick of each
 * position collects its values. So the work follows the picks, and the table of positions needs no clearing. */
#include <omp.h>

#include "entries.h"

typedef struct {
    double *sums;
    uint32_t *counts, *last_pick;
} workspace;

/* `entries` is where the tile's positions start in the lookup. */
DDPRT_INLINE void average_tile(float *tile, const float *values, ddprt_lookup lookup, ddprt_dtype dtype, size_t entries,
                               tile_layout layout, workspace in, size_t size) {
    bool is_sparse = size > lookup.picked;
    size_t step = lookup.one_value ? 0 : 1, bins = least(size, lookup.picked);
    for (size_t i = 0; is_sparse && i < lookup.picked; i++) {
        size_t position = (size_t)ddprt_load_integer(lookup.positions, dtype, entries + i);
        __builtin_prefetch(tile + offset_in(layout, position), 1);
        in.last_pick[position] = (uint32_t)i;
    }
    memset(in.sums, 0, bins * sizeof *in.sums);
    memset(in.counts, 0, bins * sizeof *in.counts);
    for (size_t i = 0; i < lookup.picked; i++) {
        size_t position = (size_t)ddprt_load_integer(lookup.positions, dtype, entries + i);
        size_t bin = is_sparse ? in.last_pick[position] : position;
        in.sums[bin] += values[i * step];
        in.counts[bin]++;
    }
    for (size_t bin = 0; bin < bins; bin++) {
        size_t position = is_sparse ? (size_t)ddprt_load_integer(lookup.positions, dtype, entries + bin) : bin;
        if (in.counts[bin])
            tile[offset_in(layout, position)] = (float)(in.sums[bin] / in.counts[bin]);
    }
}

void ON_PATH(scatter_mean)(float *x, const float *values, const ddprt_lookup *lookup, ddprt_tiling tiling,
                           ddprt_stream *stream) {
    size_t tiles = ddprt_tile_count(tiling), size = ddprt_tile_size(tiling), picked = lookup->picked;
    if (!ON_PATH(check_tile_positions)(lookup, tiling, stream))
        return;
    size_t shares = tiles * picked < THREADED_FROM ? 1 : least(tiles, omp_get_max_threads());
    size_t room = picked + divide_up(picked + size, 2);
    double *scratch = stream->scratch(stream, shares * room * sizeof *scratch);
    if (!scratch)
        return;
    tile_layout layout = layout_of(tiling);
    THREADED(tiles * picked)
    for (size_t share = 0; share < shares; share++) {
        uint32_t *counts = (uint32_t *)(scratch + share * room + picked);
        workspace in = {scratch + share * room, counts, counts + picked};
        for (size_t tile = tiles * share / shares; tile < tiles * (share + 1) / shares; tile++) {
            float *start = x + ddprt_tile_start(tiling, tile);
            const float *own = lookup->one_value ? values : values + tile * picked;
            size_t entries = lookup->shared ? 0 : tile * picked;
            if (lookup->dtype == DDPRT_I32)
                average_tile(start, own, *lookup, DDPRT_I32, entries, layout, in, size);
            else
                average_tile(start, own, *lookup, DDPRT_I64, entries, layout, in, size);
        }
    }
}
