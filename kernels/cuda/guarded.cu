// The optimizers, clipping, and the undoing of a skipped step.
#include "guarded.h"

#include "access.cuh"
#include "entries.cuh"
#include "optim.h"

namespace ddprt {
namespace {

using Floats = Span<WIDE<float>>;

template <bool Momentum>
__global__ void sgd_kernel(float *weights, float *velocity, const float *gradients, ddprt_sgd settings,
                           const int32_t *skip, Floats span) {
    if (skip && *skip)
        return;
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> w = load<N>(weights + i), g = load<N>(gradients + i);
        Values<float, N> v = Momentum ? load<N>(velocity + i) : Values<float, N>{};
#pragma unroll
        for (int e = 0; e < N; e++)
            w.at[e] -= settings.lr * ddprt_sgd_direction(Momentum ? &v.at[e] : nullptr, w.at[e], g.at[e], settings);
        store(weights + i, w);
        if (Momentum)
            store(velocity + i, v);
    });
}

__global__ void adam_kernel(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by,
                            const int32_t *skip, Floats span) {
    if (skip && *skip)
        return;
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> w = load<N>(weights + i), g = load<N>(gradients + i);
        Values<float, N> m = load<N>(mean + i), v = load<N>(square + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            w.at[e] = ddprt_adam_weight(&m.at[e], &v.at[e], w.at[e], g.at[e], by);
        store(weights + i, w);
        store(mean + i, m);
        store(square + i, v);
    });
}

__global__ void copy_if_kernel(ddprt_copies copies, const int32_t *flag) {
    if (!*flag)
        return;
    for (int each = 0; each < copies.count; each++) {
        char *dst = copies.at[each].dst;
        const char *src = copies.at[each].src;
        size_t nbytes = copies.at[each].nbytes;
        Span<16> span = {nbytes, 0, is_aligned(dst) && is_aligned(src) ? nbytes / 16 : 0};
        for_each(span, [&](size_t i, auto width) { store(dst + i, load<decltype(width)::value>(src + i)); });
    }
}

// Each thread works the norm out for itself, which costs less than a launch of its own.
__global__ void clip_kernel(float *x, double *total, const double *norms, size_t norm_count, double most,
                            const int32_t *skip, Floats span) {
    double squares = 0;
    for (size_t i = 0; i < norm_count; i++)
        squares += norms[i] * norms[i];
    double norm = sqrt(squares);
    if (thread_index() == 0)
        *total = norm;
    if (!(norm > most) || (skip && *skip))
        return;
    float factor = (float)(most / norm);
    for_each(span, [&](size_t i, auto width) {
        auto values = load<decltype(width)::value>(x + i);
        for (float &value : values.at)
            value *= factor;
        store(x + i, values);
    });
}

void guarded_sgd(float *weights, float *velocity, const float *gradients, ddprt_sgd settings, const int32_t *skip,
                 size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, weights, velocity, gradients);
    launch(velocity ? sgd_kernel<true> : sgd_kernel<false>, span.grid(stream), stream, weights, velocity, gradients,
           settings, skip, span);
}

void guarded_adam(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by,
                  const int32_t *skip, size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, weights, mean, square, gradients);
    launch(adam_kernel, span.grid(stream), stream, weights, mean, square, gradients, by, skip, span);
}

// It nearly always has nothing to do, so it gets a small grid.
void copy_if(const ddprt_copies *copies, const int32_t *flag, ddprt_stream *stream) {
    launch(copy_if_kernel, {(size_t)queue_of(stream)->multiprocessors}, stream, *copies, flag);
}

void clip(float *x, double *total, const double *norms, size_t norm_count, double most, const int32_t *skip,
          size_t count, ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, x);
    launch(clip_kernel, block_each(span.grid(stream).blocks, stream), stream, x, total, norms, norm_count, most, skip,
           span);
}

} // namespace

void sgd(float *weights, float *velocity, const float *gradients, ddprt_sgd settings, size_t count,
         ddprt_stream *stream) {
    guarded_sgd(weights, velocity, gradients, settings, nullptr, count, stream);
}

void adam(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by, size_t count,
          ddprt_stream *stream) {
    guarded_adam(weights, mean, square, gradients, by, nullptr, count, stream);
}

} // namespace ddprt

const ddprt_guarded_kernels ddprt_cuda_guarded = {ddprt::guarded_sgd, ddprt::guarded_adam, ddprt::copy_if, ddprt::clip};
