// Parameter freezing, and the change of the weights since they were last averaged (the anchor).
#include "entries.cuh"
#include "freezing.h"
#include "selection.cuh"

namespace ddprt {
namespace {

using Floats = Values<float, PER_THREAD>;

struct PackChange {
    float *packed;
    const float *weights, *anchor;

    DDPRT_DEVICE void operator()(Run run) const {
        Floats now = run.read(weights), then = run.read(anchor);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (run.active.at[e])
                packed[run.packed_index++] = now.at[e] - then.at[e];
    }
};

struct ApplyChange {
    float *weights, *anchor;
    const float *packed;

    DDPRT_DEVICE void operator()(Run run) const {
        Floats values = run.read(anchor), change = run.expand(packed);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            values.at[e] += change.at[e];
        run.write(anchor, values);
        run.write(weights, values);
    }
};

struct CheckStability {
    ddprt_stability of;
    uint8_t *active;
    const float *packed;

    DDPRT_DEVICE void operator()(Run run) const {
        Floats mean = run.read(of.mean), magnitude = run.read(of.magnitude), change = run.expand(packed);
        Values<uint32_t, PER_THREAD> counters = run.read(of.counters);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            run.active.at[e] = ddprt_check_scalar(&mean.at[e], &magnitude.at[e], &counters.at[e], run.active.at[e] != 0,
                                                  change.at[e], of.ema, of.threshold);
        run.write(of.mean, mean);
        run.write(of.magnitude, magnitude);
        run.write(of.counters, counters);
        run.write(active, run.active);
    }
};

__global__ void digest_words_kernel(uint64_t *partials, const uint8_t *mask, size_t count) {
    constexpr int N = WIDE<uint8_t>;
    uint64_t sum = 0;
    for (size_t word = thread_index(); word * 64 < count; word += thread_count()) {
        uint64_t mask_bits = 0;
#pragma unroll
        for (int bit = 0; bit < 64; bit += N)
            mask_bits |= (uint64_t)bitset_of(load_before<N>(mask, word * 64 + bit, count)) << bit;
        sum += ddprt_digest_word(mask_bits, word);
    }
    sum = block_reduce(sum);
    if (threadIdx.x == 0)
        partials[blockIdx.x] = sum;
}

__global__ void digest_total_kernel(uint64_t *digest, const uint64_t *partials, size_t count) {
    uint64_t sum = block_sum_of(partials, count);
    if (threadIdx.x == 0)
        *digest = sum;
}

} // namespace

void pack_change(float *packed, const float *weights, const float *anchor, const uint8_t *active, size_t count,
                 size_t selected, ddprt_stream *stream) {
    visit_selection(PackChange{packed, weights, anchor}, active, count, selected, stream);
}

void apply_change(float *weights, float *anchor, const float *packed, const uint8_t *active, size_t count,
                  size_t selected, ddprt_stream *stream) {
    visit_selection(ApplyChange{weights, anchor, packed}, active, count, selected, stream);
}

void check_stability(ddprt_stability of, uint8_t *active, const float *packed, size_t count, size_t selected,
                     ddprt_stream *stream) {
    visit_selection(CheckStability{of, active, packed}, active, count, selected, stream);
}

void digest_mask(uint64_t *digest, const uint8_t *mask, size_t count, ddprt_stream *stream) {
    Grid grid = one_wave(divide_up(count, 64), stream);
    uint64_t *partials = scratch_of<uint64_t>(grid.blocks, stream);
    if (!partials)
        return;
    launch(digest_words_kernel, grid, stream, partials, mask, count);
    launch(digest_total_kernel, {1}, stream, digest, partials, grid.blocks);
}

} // namespace ddprt
