// Changes since an anchor, and their stability. One launch counts each segment's active scalars, and the next visits
// every scalar with its place among the packed ones.
#include "block.cuh"
#include "entries.cuh"
#include "freezing.h"

namespace ddprt {
namespace {

constexpr int PER_THREAD = 4;
constexpr int STEP = PER_THREAD * BLOCK;

using Floats = Values<float, PER_THREAD>;
using Truths = Values<uint8_t, PER_THREAD>;

struct Selection {
    const uint8_t *active;
    size_t count, selected;
    Segments segments;
    size_t *found; // in each segment
};

// A thread's run of scalars, of which those from `end` on do not exist.
struct Run {
    size_t first, end, place;
    Truths active;

    template <class T> DDPRT_DEVICE Values<T, PER_THREAD> read(const T *x) const {
        return load_before<PER_THREAD>(x, first, end);
    }

    template <class T> DDPRT_DEVICE void write(T *x, const Values<T, PER_THREAD> &values) const {
        if (first + PER_THREAD <= end && is_aligned(x + first, sizeof values))
            return store(x + first, values);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (first + e < end)
                x[first + e] = values.at[e];
    }

    // With zeros where frozen.
    DDPRT_DEVICE Floats spread(const float *packed) const {
        Floats values;
        size_t next = place;
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            values.at[e] = active.at[e] ? packed[next++] : 0.0F;
        return values;
    }
};

struct PackChange {
    float *packed;
    const float *weights, *anchor;

    DDPRT_DEVICE void operator()(Run run) const {
        Floats now = run.read(weights), then = run.read(anchor);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (run.active.at[e])
                packed[run.place++] = now.at[e] - then.at[e];
    }
};

struct ApplyChange {
    float *weights, *anchor;
    const float *packed;

    DDPRT_DEVICE void operator()(Run run) const {
        Floats values = run.read(anchor), change = run.spread(packed);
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
        Floats mean = run.read(of.mean), magnitude = run.read(of.magnitude), change = run.spread(packed);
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

template <int N> DDPRT_DEVICE uint32_t bitset_of(const Values<uint8_t, N> &truths) {
    uint32_t bits = 0;
#pragma unroll
    for (int e = 0; e < N; e++)
        bits |= (uint32_t)(truths.at[e] != 0) << e;
    return bits;
}

__global__ void count_active_kernel(Selection job) {
    constexpr int N = WIDE<uint8_t>;
    size_t begin = blockIdx.x * job.segments.length, end = lesser(begin + job.segments.length, job.count), found = 0;
    for (size_t first = begin + threadIdx.x * N; first < end; first += BLOCK * N)
        found += __popc(bitset_of(load_before<N>(job.active, first, end)));
    found = block_reduce(found);
    if (threadIdx.x == 0)
        job.found[blockIdx.x] = found;
}

template <class Visit> __global__ void visit_selection_kernel(Visit visit, Selection job, ddprt_fault *fault) {
    size_t total = block_sum_of(job.found, job.segments.count);
    if (total != job.selected) {
        if (thread_index() == 0)
            note_fault(fault, DDPRT_FAULT_SELECTED, (int64_t)total, (int64_t)job.selected);
        return;
    }
    size_t earlier = block_sum_of(job.found, blockIdx.x);
    size_t begin = blockIdx.x * job.segments.length, end = lesser(begin + job.segments.length, job.count);
    for (size_t start = begin; start < end; start += STEP) {
        size_t first = start + threadIdx.x * PER_THREAD;
        Truths active = load_before<PER_THREAD>(job.active, first, end);
        Scan<uint32_t> scan = block_scan((uint32_t)__popc(bitset_of(active)));
        visit(Run{first, end, earlier + scan.before, active});
        earlier += scan.total;
    }
}

template <class Visit> __global__ void visit_all_kernel(Visit visit, size_t count) {
    for (size_t first = thread_index() * PER_THREAD; first < count; first += thread_count() * PER_THREAD) {
        Run run = {first, count, first, {}};
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            run.active.at[e] = first + e < count;
        visit(run);
    }
}

template <class Visit>
void visit_selection(Visit visit, const uint8_t *active, size_t count, size_t selected, ddprt_stream *stream) {
    if (!active)
        return launch(visit_all_kernel<Visit>, thread_each(divide_up(count, PER_THREAD), stream), stream, visit, count);
    Segments segments = segments_of(count, STEP, full_grid(stream));
    Selection job = {active, count, selected, segments, scratch_of<size_t>(segments.count, stream)};
    if (!job.found)
        return;
    launch(count_active_kernel, {segments.count}, stream, job);
    launch(visit_selection_kernel<Visit>, {segments.count}, stream, visit, job, stream->fault);
}

__global__ void digest_words_kernel(uint64_t *partials, const uint8_t *mask, size_t count) {
    constexpr int N = WIDE<uint8_t>;
    uint64_t sum = 0;
    for (size_t word = thread_index(); word * 64 < count; word += thread_count()) {
        uint64_t truths = 0;
#pragma unroll
        for (int bit = 0; bit < 64; bit += N)
            truths |= (uint64_t)bitset_of(load_before<N>(mask, word * 64 + bit, count)) << bit;
        sum += ddprt_digest_word(truths, word);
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
    Grid grid = thread_each(divide_up(count, 64), stream);
    uint64_t *partials = scratch_of<uint64_t>(grid.blocks, stream);
    if (!partials)
        return;
    launch(digest_words_kernel, grid, stream, partials, mask, count);
    launch(digest_total_kernel, {1}, stream, digest, partials, grid.blocks);
}

} // namespace ddprt
