// Packing and unpacking by a mask. One launch counts each segment's selected values, and the next moves them.
#include "block.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

constexpr int PER_THREAD = 4;
constexpr int STEP = PER_THREAD * BLOCK;

enum class Move { PackValues, PackPositions, UnpackValues };

struct Masking {
    const uint8_t *mask;
    size_t count, selected;
    Segments segments;
    size_t *found; // in each segment
};

template <int N> DDPRT_DEVICE uint32_t count_true(const Values<uint8_t, N> &truths) {
    uint32_t count = 0;
#pragma unroll
    for (int e = 0; e < N; e++)
        count += truths.at[e] != 0;
    return count;
}

__global__ void count_selected_kernel(Masking job) {
    constexpr int N = WIDE<uint8_t>;
    size_t begin = blockIdx.x * job.segments.length, end = lesser(begin + job.segments.length, job.count), found = 0;
    for (size_t first = begin + threadIdx.x * N; first < end; first += BLOCK * N)
        found += count_true(load_before<N>(job.mask, first, end));
    found = block_reduce(found);
    if (threadIdx.x == 0)
        job.found[blockIdx.x] = found;
}

template <Move Way, class T>
__global__ void move_selected_kernel(T *dst, const T *src, Masking job, ddprt_fault *fault) {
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
        Values<uint8_t, PER_THREAD> truths = load_before<PER_THREAD>(job.mask, first, end);
        Values<T, PER_THREAD> values = {};
        if constexpr (Way == Move::PackValues)
            values = load_before<PER_THREAD>(src, first, end);
        Scan<uint32_t> scan = block_scan(count_true(truths));
        size_t place = earlier + scan.before;
        earlier += scan.total;
        if constexpr (Way == Move::UnpackValues) {
#pragma unroll
            for (int e = 0; e < PER_THREAD; e++)
                if (truths.at[e])
                    values.at[e] = src[place++];
        }
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (truths.at[e])
                dst[Way == Move::UnpackValues ? first + e : place++] =
                    Way == Move::PackPositions ? (T)(first + e) : values.at[e];
    }
}

template <Move Way>
void move_selected(void *dst, const void *src, const uint8_t *mask, size_t element_nbytes, size_t count,
                   size_t selected, ddprt_stream *stream) {
    Segments segments = segments_of(count, STEP, full_grid(stream));
    Masking job = {mask, count, selected, segments, scratch_of<size_t>(segments.count, stream)};
    if (!job.found)
        return;
    launch(count_selected_kernel, {segments.count}, stream, job);
    with_element_type(element_nbytes, [&](auto type) {
        launch(move_selected_kernel<Way, decltype(type)>, {segments.count}, stream, dst, src, job, stream->fault);
    });
}

} // namespace

void pack(void *packed, const void *x, const uint8_t *mask, size_t element_nbytes, size_t count, size_t selected,
          ddprt_stream *stream) {
    if (x)
        move_selected<Move::PackValues>(packed, x, mask, element_nbytes, count, selected, stream);
    else
        move_selected<Move::PackPositions>(packed, x, mask, element_nbytes, count, selected, stream);
}

void unpack(void *x, const void *packed, const uint8_t *mask, size_t element_nbytes, size_t count, size_t selected,
            ddprt_stream *stream) {
    move_selected<Move::UnpackValues>(x, packed, mask, element_nbytes, count, selected, stream);
}

} // namespace ddprt
