// For kernels in which each warp handles one row.
#pragma once

#include "../block.cuh"

namespace ddprt::sequence {

inline Grid warp_each(size_t rows, ddprt_stream *stream) {
    return thread_each(rows * WARP, stream);
}

template <class Visit> DDPRT_DEVICE void for_each_row(size_t rows, Visit visit) {
    for (size_t row = thread_index() / WARP; row < rows; row += thread_count() / WARP)
        visit(row);
}

// Every lane gets the sum of term(0) to term(count - 1).
template <class Term> DDPRT_DEVICE float row_sum(size_t count, Term term) {
    float sum = 0;
    for (size_t i = lane_index(); i < count; i += WARP)
        sum += term(i);
    return warp_reduce(sum);
}

// Every lane gets the row's maximum.
DDPRT_DEVICE float row_largest(const float *row, size_t count) {
    float largest = -INFINITY;
    for (size_t i = lane_index(); i < count; i += WARP)
        largest = fmaxf(largest, row[i]);
    return warp_reduce(largest, Greatest());
}

} // namespace ddprt::sequence
