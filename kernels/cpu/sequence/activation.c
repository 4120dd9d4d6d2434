/* Elementwise layers. These are plain loops, which the compiler vectorises for each path. */
#include "activation.h"

#include "entries.h"

#define FOR_ACTIVATION(name, activation, ...)                                                                          \
    switch (activation) {                                                                                              \
        CASE(name, DDPRT_RELU, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_GELU, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_GELU_TANH, __VA_ARGS__);                                                                      \
        CASE(name, DDPRT_TANH, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_SIGMOID, __VA_ARGS__);                                                                        \
    }

DDPRT_INLINE void forward_loop(float *restrict y, const float *restrict x, ddprt_activation activation, size_t count) {
    for (size_t i = 0; i < count; i++)
        y[i] = ddprt_activated(activation, x[i]);
}

void ON_PATH(activate)(float *y, const float *x, ddprt_activation activation, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        FOR_ACTIVATION(A, activation, forward_loop(y + first, x + first, A, least(CHUNK, count - first)))
}

DDPRT_INLINE void backward_loop(float *restrict gradient, const float *restrict saved, ddprt_activation activation,
                                size_t count) {
    for (size_t i = 0; i < count; i++)
        gradient[i] = ddprt_input_gradient(activation, gradient[i], saved[i]);
}

void ON_PATH(activate_backward)(float *gradient, const float *saved, ddprt_activation activation, size_t count,
                                ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        FOR_ACTIVATION(A, activation, backward_loop(gradient + first, saved + first, A, least(CHUNK, count - first)))
}

static void swiglu_chunk(float *restrict y, const float *gate, const float *up, size_t count) {
    for (size_t i = 0; i < count; i++)
        y[i] = ddprt_swiglu_of(gate[i], up[i]);
}

void ON_PATH(swiglu)(float *y, const float *gate, const float *up, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        swiglu_chunk(y + first, gate + first, up + first, least(CHUNK, count - first));
}

static void swiglu_backward_chunk(float *restrict gradient, float *restrict grad_up, const float *gate, const float *up,
                                  size_t count) {
    for (size_t i = 0; i < count; i++) {
        ddprt_swiglu_gradients grads = ddprt_swiglu_input_gradients(gradient[i], gate[i], up[i]);
        gradient[i] = grads.gate;
        grad_up[i] = grads.up;
    }
}

void ON_PATH(swiglu_backward)(float *gradient, float *grad_up, const float *gate, const float *up, size_t count,
                              ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        swiglu_backward_chunk(gradient + first, grad_up + first, gate + first, up + first, least(CHUNK, count - first));
}

static void add_chunk(float *restrict sum, const float *a, const float *b, float scale, size_t count) {
    for (size_t i = 0; i < count; i++)
        sum[i] = a[i] + scale * b[i];
}

void ON_PATH(add)(float *sum, const float *a, const float *b, float scale, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        add_chunk(sum + first, a + first, b + first, scale, least(CHUNK, count - first));
}

static void drop_together(float *y, const float *x, ddprt_dropout_options dropout, size_t first, size_t count) {
    float factors[DDPRT_DROPPED_TOGETHER];
    for (size_t i = 0; i < DDPRT_DROPPED_APART; i++) {
        ddprt_drop_factors four = ddprt_drop(dropout, first / 4 + i);
        for (size_t part = 0; part < 4; part++)
            factors[part * DDPRT_DROPPED_APART + i] = four.at[part];
    }
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        y[first + i] = x[first + i] * factors[i];
}

void ON_PATH(dropout)(float *y, const float *x, ddprt_dropout_options dropout, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += DDPRT_DROPPED_TOGETHER)
        drop_together(y, x, dropout, first, least(DDPRT_DROPPED_TOGETHER, count - first));
}
