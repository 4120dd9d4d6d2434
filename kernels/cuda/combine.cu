// The arithmetic of the reductions that are not left to NCCL.
#include "access.cuh"
#include "combine.h"

namespace ddprt {
namespace {

DDPRT_DEVICE double combined(ddprt_reduction op, double x, double y) {
    switch (op) {
    case DDPRT_PRODUCT: return x * y;
    case DDPRT_MIN: return y < x || y != y ? y : x;
    case DDPRT_MAX: return y > x || y != y ? y : x;
    default: return x + y;
    }
}

DDPRT_DEVICE int64_t combined(ddprt_reduction op, int64_t x, int64_t y) {
    ddprt_binary binary = op == DDPRT_PRODUCT ? DDPRT_MUL
                          : op == DDPRT_MIN   ? DDPRT_MINIMUM
                          : op == DDPRT_MAX   ? DDPRT_MAXIMUM
                                              : DDPRT_ADD;
    return ddprt_binary_integer(binary, x, y, 1);
}

constexpr int GROUP = 4;

template <ddprt_dtype Dtype, class T>
__global__ void combine_kernel(T *result, ddprt_contributions from, ddprt_reduction op, Span<GROUP> span) {
    constexpr bool IS_INTEGER = Dtype == DDPRT_I32 || Dtype == DDPRT_I64 || Dtype == DDPRT_U8;
    using Wide = std::conditional_t<IS_INTEGER, int64_t, double>;
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<Wide, N> running = {};
        for (int rank = 0; rank < from.size; rank++) {
            const void *source = rank == from.rank ? from.own : from.inbox + rank * from.stride_nbytes;
            Values<T, N> next = load<N>((const T *)source + i);
#pragma unroll
            for (int e = 0; e < N; e++) {
                Wide value = IS_INTEGER ? (Wide)next.at[e] : (Wide)ddprt_load_number(next.at, Dtype, e);
                running.at[e] = rank ? combined(op, running.at[e], value) : value;
            }
        }
        Values<T, N> rounded;
#pragma unroll
        for (int e = 0; e < N; e++)
            if constexpr (IS_INTEGER)
                rounded.at[e] = (T)running.at[e];
            else
                ddprt_store_number(rounded.at, Dtype, e,
                                   op == DDPRT_MEAN ? running.at[e] / from.divisor : running.at[e]);
        store(result + i, rounded);
    });
}

__global__ void divide_kernel(float *x, float divisor, Span<WIDE<float>> span) {
    for_each(span, [&](size_t i, auto width) {
        auto values = load<decltype(width)::value>(x + i);
        for (float &value : values.at)
            value /= divisor;
        store(x + i, values);
    });
}

constexpr int MOST_COPIES = 32;

struct Copies {
    int count;
    char *to[MOST_COPIES];
    ddprt_span from[MOST_COPIES];
};

// Copies whole words of N bytes, and then the rest.
template <int N> DDPRT_DEVICE void copy_in_words(uint8_t *to, const uint8_t *from, size_t nbytes) {
    for_each(Span<N>{nbytes, 0, nbytes / N},
             [&](size_t i, auto width) { store(to + i, load<decltype(width)::value>(from + i)); });
}

__global__ void copy_spans_kernel(Copies copies) {
    for (int i = 0; i < copies.count; i++) {
        uint8_t *to = (uint8_t *)copies.to[i];
        const uint8_t *from = (const uint8_t *)copies.from[i].data;
        uintptr_t both = (uintptr_t)to | (uintptr_t)from;
        if (both % 16 == 0)
            copy_in_words<16>(to, from, copies.from[i].nbytes);
        else if (both % 4 == 0)
            copy_in_words<4>(to, from, copies.from[i].nbytes);
        else if (both % 2 == 0)
            copy_in_words<2>(to, from, copies.from[i].nbytes);
        else
            copy_in_words<1>(to, from, copies.from[i].nbytes);
    }
}

__global__ void raise_if_kernel(int32_t *flag, const int32_t *condition) {
    if (threadIdx.x == 0 && *condition)
        *flag = 1;
}

} // namespace
} // namespace ddprt

void ddprt_cuda_combine(void *result, ddprt_contributions from, ddprt_reduction op, ddprt_stream *stream) {
    ddprt::with_stored_type(from.dtype, [&](auto stored) {
        using T = typename decltype(stored)::type;
        auto span = ddprt::span_of<ddprt::GROUP>(from.count, (T *)result, (const T *)from.own, (const T *)from.inbox,
                                                 (const T *)(from.inbox + from.stride_nbytes));
        ddprt::launch(ddprt::combine_kernel<decltype(stored)::dtype, T>, span.grid(stream), stream, result, from, op,
                      span);
    });
}

void ddprt_cuda_divide(float *x, float divisor, size_t count, ddprt_stream *stream) {
    auto span = ddprt::span_of<ddprt::WIDE<float>>(count, x);
    ddprt::launch(ddprt::divide_kernel, span.grid(stream), stream, x, divisor, span);
}

void ddprt_cuda_copy_spans(const ddprt_span *to, const ddprt_span *from, int count, ddprt_stream *stream) {
    for (int first = 0; first < count; first += ddprt::MOST_COPIES) {
        ddprt::Copies copies = {};
        copies.count = ddprt::lesser(ddprt::MOST_COPIES, count - first);
        size_t longest = 0;
        for (int i = 0; i < copies.count; i++) {
            copies.to[i] = to[first + i].data;
            copies.from[i] = from[first + i];
            longest = ddprt::greater(longest, copies.from[i].nbytes);
        }
        ddprt::launch(ddprt::copy_spans_kernel, ddprt::thread_each(longest / 4, stream), stream, copies);
    }
}

void ddprt_cuda_raise_if(int32_t *flag, const int32_t *condition, ddprt_stream *stream) {
    ddprt::launch(ddprt::raise_if_kernel, {1, ddprt::WARP}, stream, flag, condition);
}
