// Elementwise layers.
#include "activation.h"

#include "../access.cuh"
#include "entries.cuh"

namespace ddprt::sequence {
namespace {

using Floats = Span<WIDE<float>>;

__global__ void activate_kernel(float *y, const float *x, ddprt_activation activation, Floats span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> values = load<N>(x + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] = ddprt_activated(activation, values.at[e]);
        store(y + i, values);
    });
}

__global__ void activate_backward_kernel(float *gradient, const float *saved, ddprt_activation activation,
                                         Floats span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> grads = load<N>(gradient + i), values = load<N>(saved + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            grads.at[e] = ddprt_input_gradient(activation, grads.at[e], values.at[e]);
        store(gradient + i, grads);
    });
}

__global__ void swiglu_kernel(float *y, const float *gate, const float *up, Floats span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> gates = load<N>(gate + i), values = load<N>(up + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] = ddprt_swiglu_of(gates.at[e], values.at[e]);
        store(y + i, values);
    });
}

__global__ void swiglu_backward_kernel(float *gradient, float *grad_up, const float *gate, const float *up,
                                       Floats span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> grads = load<N>(gradient + i), gates = load<N>(gate + i), values = load<N>(up + i);
#pragma unroll
        for (int e = 0; e < N; e++) {
            ddprt_swiglu_gradients both = ddprt_swiglu_input_gradients(grads.at[e], gates.at[e], values.at[e]);
            gates.at[e] = both.gate;
            values.at[e] = both.up;
        }
        store(gradient + i, gates);
        store(grad_up + i, values);
    });
}

__global__ void add_kernel(float *sum, const float *a, const float *b, float scale, Floats span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> first = load<N>(a + i), second = load<N>(b + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            first.at[e] += scale * second.at[e];
        store(sum + i, first);
    });
}

// Each thread handles the four values of one block of Philox.
__global__ void dropout_kernel(float *y, const float *x, ddprt_dropout_options dropout, size_t count,
                               size_t positions) {
    for (size_t position = thread_index(); position < positions; position += thread_count()) {
        ddprt_drop_factors factors = ddprt_drop(dropout, position);
        size_t i = position / DDPRT_DROPPED_APART * DDPRT_DROPPED_TOGETHER + position % DDPRT_DROPPED_APART;
#pragma unroll
        for (int part = 0; part < 4; part++, i += DDPRT_DROPPED_APART)
            if (i < count)
                y[i] = x[i] * factors.at[part];
    }
}

} // namespace

void activate(float *y, const float *x, ddprt_activation activation, size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, y, x);
    launch(activate_kernel, span.grid(stream), stream, y, x, activation, span);
}

void activate_backward(float *gradient, const float *saved, ddprt_activation activation, size_t count,
                       ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, gradient, saved);
    launch(activate_backward_kernel, span.grid(stream), stream, gradient, saved, activation, span);
}

void swiglu(float *y, const float *gate, const float *up, size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, y, gate, up);
    launch(swiglu_kernel, span.grid(stream), stream, y, gate, up, span);
}

void swiglu_backward(float *gradient, float *grad_up, const float *gate, const float *up, size_t count,
                     ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, gradient, grad_up, gate, up);
    launch(swiglu_backward_kernel, span.grid(stream), stream, gradient, grad_up, gate, up, span);
}

void add(float *sum, const float *a, const float *b, float scale, size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, sum, a, b);
    launch(add_kernel, span.grid(stream), stream, sum, a, b, scale, span);
}

void dropout(float *y, const float *x, ddprt_dropout_options dropout, size_t count, ddprt_stream *stream) {
    size_t positions = round_up(count, DDPRT_DROPPED_TOGETHER) / 4;
    launch(dropout_kernel, thread_each(positions, stream), stream, y, x, dropout, count, positions);
}

} // namespace ddprt::sequence
