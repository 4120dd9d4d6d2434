// Visits every scalar of a mask with its index among the active ones. One launch counts the active scalars of each
// warp's group, CUB turns the counts into offsets, and a last launch visits the scalars.
#pragma once

#include "block.cuh"
#include "cub.cuh"

namespace ddprt {
namespace {

constexpr int PER_THREAD = 4;
constexpr int GROUP = PER_THREAD * WARP;

using Mask = Values<uint8_t, PER_THREAD>;

// A thread's consecutive scalars, of which those from `end` on do not exist. `packed_index` is that of the first
// active one.
struct Run {
    size_t first, end, packed_index;
    Mask active;

    template <class T> DDPRT_DEVICE Values<T, PER_THREAD> read(const T *x) const {
        return load_before<PER_THREAD>(x, first, end);
    }

    template <class T> DDPRT_DEVICE void write(T *x, const Values<T, PER_THREAD> &values) const {
        store_before(x, first, end, values);
    }

    // Reads the active scalars' values from a packed array, and gives the others zeros.
    template <class T> DDPRT_DEVICE Values<T, PER_THREAD> expand(const T *packed) const {
        Values<T, PER_THREAD> values;
        size_t next = packed_index;
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            values.at[e] = active.at[e] ? packed[next++] : T{};
        return values;
    }
};

template <int N> DDPRT_DEVICE uint32_t bitset_of(const Values<uint8_t, N> &mask) {
    uint32_t bits = 0;
#pragma unroll
    for (int e = 0; e < N; e++)
        bits |= (uint32_t)(mask.at[e] != 0) << e;
    return bits;
}

__global__ void count_active_kernel(uint64_t *counts, const uint8_t *active, size_t count, size_t groups) {
    constexpr int N = WIDE<uint8_t>;
    for (size_t group = thread_index(); group < groups; group += thread_count()) {
        int found = 0;
        for (int i = 0; i < GROUP; i += N)
            found += __popc(bitset_of(load_before<N>(active, group * GROUP + i, count)));
        counts[group] = found;
    }
}

// The last of the offsets is the number of active scalars.
template <class Visit>
__global__ void visit_selection_kernel(Visit visit, const uint8_t *active, const uint64_t *offsets, size_t count,
                                       size_t selected, ddprt_fault *fault) {
    size_t groups = divide_up(count, GROUP);
    if (offsets[groups] != selected) {
        if (thread_index() == 0)
            note_fault(fault, DDPRT_FAULT_SELECTED, (int64_t)offsets[groups], (int64_t)selected);
        return;
    }
    unsigned earlier_lanes = (1U << lane_index()) - 1;
    for (size_t group = thread_index() / WARP; group < groups; group += thread_count() / WARP) {
        size_t first = group * GROUP + lane_index() * PER_THREAD;
        Run run = {first, count, offsets[group], load_before<PER_THREAD>(active, first, count)};
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            run.packed_index += __popc(__ballot_sync(ALL_LANES, run.active.at[e]) & earlier_lanes);
        visit(run);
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

// Without a mask, every scalar is active.
template <class Visit>
void visit_selection(Visit visit, const uint8_t *active, size_t count, size_t selected, ddprt_stream *stream) {
    Grid grid = thread_each(divide_up(count, PER_THREAD), stream);
    if (!active)
        return launch(visit_all_kernel<Visit>, grid, stream, visit, count);
    size_t groups = divide_up(count, GROUP) + 1; // the offset of an empty group after the last is the total
    Temporary temporary = {};
    exclusive_sum(nullptr, nullptr, groups, temporary, stream);
    uint64_t *counts = scratch_of<uint64_t>(2 * groups + divide_up(temporary.nbytes, sizeof *counts), stream);
    if (!counts)
        return;
    uint64_t *offsets = counts + groups;
    temporary.data = offsets + groups;
    launch(count_active_kernel, thread_each(groups, stream), stream, counts, active, count, groups);
    exclusive_sum(offsets, counts, groups, temporary, stream);
    launch(visit_selection_kernel<Visit>, grid, stream, visit, active, offsets, count, selected, stream->fault);
}

} // namespace
} // namespace ddprt
