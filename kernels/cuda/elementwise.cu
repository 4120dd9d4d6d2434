// Elementwise operations.
#include "access.cuh"
#include "entries.cuh"
#include "philox.h"

namespace ddprt {
namespace {

template <class T> constexpr bool IS_FLOAT = std::is_same_v<T, float>;

// The type in which element.h computes a T.
template <class T> using Number = std::conditional_t<IS_FLOAT<T>, float, int64_t>;

template <class T> struct Operand {
    const T *each, *one; // at most one of them; with neither, the operand is `number`
    Number<T> number, scale;

    explicit Operand(ddprt_operand given)
        : each(given.step ? (const T *)given.data : nullptr), one(given.step ? nullptr : (const T *)given.data),
          number((Number<T>)(given.data ? 0 : given.number)), scale((Number<T>)(given.data ? given.number : 1)) {}

    template <int N> DDPRT_DEVICE Values<Number<T>, N> from(size_t i) const {
        Values<T, N> loaded = each ? load_anywhere<N>(each + i) : Values<T, N>{};
        Number<T> same = one ? *one : number;
        Values<Number<T>, N> values;
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] = each ? loaded.at[e] : same;
        return values;
    }
};

template <class T> __global__ void unary_kernel(T *x, ddprt_unary op, Span<WIDE<T>> span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<T, N> values = load<N>(x + i);
#pragma unroll
        for (int e = 0; e < N; e++)
            if constexpr (IS_FLOAT<T>)
                values.at[e] = ddprt_unary_float(op, values.at[e]);
            else
                values.at[e] = (T)ddprt_unary_integer(op, values.at[e]);
        store(x + i, values);
    });
}

// The operation is a constant, so that a fill reads nothing and only a division pays for its registers.
template <class T, ddprt_binary Op>
__global__ void binary_kernel(T *x, Operand<T> other, Span<WIDE<T>> span, ddprt_fault *fault) {
    bool by_zero = false;
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<T, N> values = Op == DDPRT_ASSIGN ? Values<T, N>{} : load<N>(x + i);
        Values<Number<T>, N> y = other.template from<N>(i);
#pragma unroll
        for (int e = 0; e < N; e++)
            if constexpr (IS_FLOAT<T>) {
                values.at[e] = ddprt_binary_float(Op, values.at[e], y.at[e], other.scale);
            } else {
                values.at[e] = (T)ddprt_binary_integer(Op, values.at[e], y.at[e], other.scale);
                by_zero |= Op == DDPRT_DIV && y.at[e] == 0;
            }
        store(x + i, values);
    });
    if (by_zero)
        note_fault(fault, DDPRT_FAULT_DIVISION, 0, 0);
}

template <class T> auto binary_kernel_for(ddprt_binary op) {
    switch (op) {
    case DDPRT_ADD: return binary_kernel<T, DDPRT_ADD>;
    case DDPRT_MUL: return binary_kernel<T, DDPRT_MUL>;
    case DDPRT_DIV: return binary_kernel<T, DDPRT_DIV>;
    case DDPRT_MINIMUM: return binary_kernel<T, DDPRT_MINIMUM>;
    case DDPRT_MAXIMUM: return binary_kernel<T, DDPRT_MAXIMUM>;
    default: return binary_kernel<T, DDPRT_ASSIGN>;
    }
}

template <class T>
__global__ void compare_kernel(uint8_t *mask, const T *x, ddprt_comparison op, Operand<T> other, Span<WIDE<T>> span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<T, N> values = load<N>(x + i);
        Values<Number<T>, N> y = other.template from<N>(i);
        Values<uint8_t, N> results;
#pragma unroll
        for (int e = 0; e < N; e++)
            results.at[e] = DDPRT_COMPARE(op, (Number<T>)values.at[e], y.at[e]);
        store(mask + i, results);
    });
}

template <class T> __global__ void where_kernel(T *x, const uint8_t *mask, Operand<T> other, Span<WIDE<T>> span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<T, N> values = load<N>(x + i);
        Values<uint8_t, N> keep = load<N>(mask + i);
        Values<Number<T>, N> y = other.template from<N>(i);
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] = keep.at[e] ? values.at[e] : (T)y.at[e];
        store(x + i, values);
    });
}

__global__ void random_kernel(float *x, ddprt_distribution distribution, float a, float b, uint64_t key, uint64_t draw,
                              size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count())
        x[i] = ddprt_random_value(distribution, a, b, key, draw, i);
}

} // namespace

void unary(void *x, ddprt_dtype dtype, ddprt_unary op, size_t count, ddprt_stream *stream) {
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        auto span = span_of<WIDE<T>>(count, (T *)x);
        launch(unary_kernel<T>, span.grid(stream), stream, x, op, span);
    });
}

void binary(void *x, ddprt_dtype dtype, ddprt_binary op, ddprt_operand other, size_t count, ddprt_stream *stream) {
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        Operand<T> operand(other);
        auto span = span_of<WIDE<T>>(count, (T *)x);
        launch(binary_kernel_for<T>(op), span.grid(stream), stream, x, operand, span, stream->fault);
    });
}

void compare(uint8_t *mask, const void *x, ddprt_dtype dtype, ddprt_comparison op, ddprt_operand other, size_t count,
             ddprt_stream *stream) {
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        Operand<T> operand(other);
        auto span = span_of<WIDE<T>>(count, mask, (const T *)x);
        launch(compare_kernel<T>, span.grid(stream), stream, mask, x, op, operand, span);
    });
}

void where(void *x, ddprt_dtype dtype, const uint8_t *mask, ddprt_operand other, size_t count, ddprt_stream *stream) {
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        Operand<T> operand(other);
        auto span = span_of<WIDE<T>>(count, (T *)x, mask);
        launch(where_kernel<T>, span.grid(stream), stream, x, mask, operand, span);
    });
}

void random(float *x, ddprt_distribution distribution, float a, float b, uint64_t key, uint64_t draw, size_t count,
            ddprt_stream *stream) {
    launch(random_kernel, thread_each(count, stream), stream, x, distribution, a, b, key, draw, count);
}

} // namespace ddprt
