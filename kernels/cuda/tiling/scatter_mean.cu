// The mean of the values that share a position, summed in an order that never changes.
#include "../block.cuh"
#include "../cub.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

constexpr size_t FEW_POSITIONS = 32;

struct Picks {
    const float *values;
    ddprt_lookup lookup;
    ddprt_tiling tiling;

    // Returns -1 for a position that is outside the tile.
    DDPRT_DEVICE int64_t position(size_t pick, ddprt_fault *fault) const {
        int64_t at = ddprt_load_integer(lookup.positions, lookup.dtype, lookup.shared ? pick % lookup.picked : pick);
        if ((uint64_t)at < ddprt_tile_size(tiling))
            return at;
        note_fault(fault, DDPRT_FAULT_POSITION, at, (int64_t)ddprt_tile_size(tiling));
        return -1;
    }

    DDPRT_DEVICE double value(size_t pick) const {
        return values[lookup.one_value ? 0 : pick];
    }
};

// For many values in a few bins: a block reads all of a tile's picks for one position.
__global__ void mean_of_bins_kernel(float *x, Picks picks, ddprt_fault *fault) {
    size_t size = ddprt_tile_size(picks.tiling), picked = picks.lookup.picked;
    for (size_t bin = blockIdx.x; bin < ddprt_tile_count(picks.tiling) * size; bin += gridDim.x) {
        size_t tile = bin / size, position = bin % size;
        double sum = 0, count = 0;
        for (size_t pick = tile * picked + threadIdx.x; pick < (tile + 1) * picked; pick += blockDim.x)
            if (picks.position(pick, fault) == (int64_t)position)
                sum += picks.value(pick), count++;
        sum = block_reduce(sum), count = block_reduce(count);
        if (threadIdx.x == 0 && count > 0)
            x[ddprt_tile_start(picks.tiling, tile) + ddprt_tile_offset(picks.tiling, position)] = (float)(sum / count);
    }
}

// A pick's key is its offset in x, or `end` if it has none.
__global__ void list_picks_kernel(Pairs pairs, Picks picks, size_t count, size_t end, ddprt_fault *fault) {
    for (size_t pick = thread_index(); pick < count; pick += thread_count()) {
        int64_t position = picks.position(pick, fault);
        pairs.keys[pick] = position < 0 ? end
                                        : ddprt_tile_start(picks.tiling, pick / picks.lookup.picked) +
                                              ddprt_tile_offset(picks.tiling, position);
        pairs.values[pick] = (uint32_t)pick;
    }
}

__global__ void mean_of_runs_kernel(float *x, Pairs sorted, Picks picks, size_t count, size_t end) {
    if (sorted.keys[count - 1] == end) // a position was bad
        return;
    for (size_t first = thread_index(); first < count; first += thread_count()) {
        uint64_t key = sorted.keys[first];
        if (first > 0 && sorted.keys[first - 1] == key)
            continue;
        double sum = 0;
        size_t next = first;
        for (; next < count && sorted.keys[next] == key; next++)
            sum += picks.value(sorted.values[next]);
        x[key] = (float)(sum / (double)(next - first));
    }
}

} // namespace

void scatter_mean(float *x, const float *values, const ddprt_lookup *lookup, ddprt_tiling tiling,
                  ddprt_stream *stream) {
    Picks picks = {values, *lookup, tiling};
    size_t tiles = ddprt_tile_count(tiling), size = ddprt_tile_size(tiling);
    size_t count = tiles * lookup->picked, end = tiles * size;
    if (size > 0 && size <= FEW_POSITIONS && lookup->picked >= size * FEW_POSITIONS / 4) {
        int threads = whole_warps(lookup->picked);
        launch(mean_of_bins_kernel, block_each(end, stream, threads), stream, x, picks, stream->fault);
        return;
    }
    int key_bits = 64 - __builtin_clzll(greater<size_t>(end, 1));
    Temporary temporary = {};
    sort_pairs({}, {}, count, key_bits, temporary, stream);
    // Scratch holds two arrays of keys, two of values, and CUB's storage.
    size_t padded = round_up(count, 64);
    uint64_t *keys = scratch_of<uint64_t>(3 * padded + divide_up(temporary.nbytes, sizeof *keys), stream);
    if (!keys)
        return;
    Pairs listed = {keys, (uint32_t *)(keys + 2 * padded)}, spare = {keys + padded, listed.values + padded};
    temporary.data = keys + 3 * padded;
    Grid grid = thread_each(count, stream);
    launch(list_picks_kernel, grid, stream, listed, picks, count, end, stream->fault);
    Pairs sorted = sort_pairs(listed, spare, count, key_bits, temporary, stream);
    launch(mean_of_runs_kernel, grid, stream, x, sorted, picks, count, end);
}

} // namespace ddprt
