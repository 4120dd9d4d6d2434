// Conversions between f32 and the 16-bit floats that collectives send.
#include "block.cuh"
#include "combine.h"

namespace ddprt {
namespace {

constexpr int GROUP = 8;

__global__ void largest_finite_kernel(int32_t *largest, const float *x, Span<WIDE<float>> span) {
    int32_t mine = 0;
    for_each(span, [&](size_t i, auto width) {
        for (float value : load<decltype(width)::value>(x + i).at)
            mine = greater(mine, ddprt_finite_magnitude(value));
    });
    mine = block_reduce(mine, Greatest());
    if (threadIdx.x == 0)
        atomicMax(largest, mine);
}

DDPRT_DEVICE float scale_of(ddprt_narrowing how) {
    return how.dtype == DDPRT_F16 ? ddprt_f16_scale(*how.largest, how.terms) : 1;
}

__global__ void to_halves_kernel(uint16_t *halves, const float *x, ddprt_narrowing how, Span<GROUP> span) {
    float scale = scale_of(how);
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> values = load<N>(x + i);
        Values<uint16_t, N> narrowed;
#pragma unroll
        for (int e = 0; e < N; e++)
            narrowed.at[e] = how.dtype == DDPRT_F16 ? ddprt_to_f16(scale * values.at[e]) : ddprt_to_bf16(values.at[e]);
        store(halves + i, narrowed);
    });
}

__global__ void from_halves_kernel(float *x, const uint16_t *halves, ddprt_narrowing how, Span<GROUP> span) {
    float scale = 1 / scale_of(how);
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<uint16_t, N> narrowed = load<N>(halves + i);
        Values<float, N> values;
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] =
                how.dtype == DDPRT_F16 ? scale * ddprt_from_f16(narrowed.at[e]) : ddprt_from_bf16(narrowed.at[e]);
        store(x + i, values);
    });
}

} // namespace
} // namespace ddprt

void ddprt_cuda_raise_to_largest(int32_t *largest, const float *x, size_t count, ddprt_stream *stream) {
    auto span = ddprt::span_of<ddprt::WIDE<float>>(count, x);
    ddprt::launch(ddprt::largest_finite_kernel, span.grid(stream), stream, largest, x, span);
}

void ddprt_cuda_to_halves(uint16_t *halves, const float *x, ddprt_narrowing how, size_t count, ddprt_stream *stream) {
    auto span = ddprt::span_of<ddprt::GROUP>(count, halves, x);
    ddprt::launch(ddprt::to_halves_kernel, span.grid(stream), stream, halves, x, how, span);
}

void ddprt_cuda_from_halves(float *x, const uint16_t *halves, ddprt_narrowing how, size_t count, ddprt_stream *stream) {
    auto span = ddprt::span_of<ddprt::GROUP>(count, x, halves);
    ddprt::launch(ddprt::from_halves_kernel, span.grid(stream), stream, x, halves, how, span);
}
