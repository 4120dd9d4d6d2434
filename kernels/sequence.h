/* The kernels for activations, norms, dropout, rotary positions and attention, under the rules of kernels.h.
 * runtime/internal/sequence.h says what each computes. */
#pragma once

#include "kernels.h"

typedef struct {
    float mean, scale; /* the scale is the reciprocal of the deviation; RMS norm takes the mean to be 0 */
} ddprt_moments;

/* The input of a layer norm, and the moments that its forward pass saved. */
typedef struct {
    const float *x;
    const ddprt_moments *moments;
    size_t rows, width;
} ddprt_layer_norm_input;

/* Turns an array of [sequences][length][heads][depth]. */
typedef struct {
    size_t sequences, length, heads, depth;
    double base;
    bool inverse;
} ddprt_rotation;

/* Where an array has its rows of `depth` floats, of which there is one for each sample, head and position. */
typedef struct {
    size_t heads, length;
    size_t sample_stride, head_stride, position_stride;
} ddprt_head_layout;

typedef struct {
    const float *q, *k, *v;
    ddprt_head_layout queries, keys, results; /* the values lie as the keys do, and a gradient as its array does */
    size_t batch, depth;
    float scale;
    bool causal;
    ddprt_dropout_options dropout;
} ddprt_attention_input;

typedef struct {
    float *q, *k, *v;
} ddprt_attention_gradients;

typedef struct ddprt_sequence_kernels {
    void (*activate)(float *y, const float *x, ddprt_activation activation, size_t count, ddprt_stream *stream);
    void (*activate_backward)(float *gradient, const float *saved, ddprt_activation activation, size_t count,
                              ddprt_stream *stream);
    void (*swiglu)(float *y, const float *gate, const float *up, size_t count, ddprt_stream *stream);
    void (*swiglu_backward)(float *gradient, float *grad_up, const float *gate, const float *up, size_t count,
                            ddprt_stream *stream);
    void (*add)(float *sum, const float *a, const float *b, float scale, size_t count, ddprt_stream *stream);
    /* y may be x. */
    void (*dropout)(float *y, const float *x, ddprt_dropout_options dropout, size_t count, ddprt_stream *stream);

    void (*softmax)(float *y, const float *x, size_t rows, size_t width, ddprt_stream *stream);
    void (*softmax_backward)(float *gradient, const float *y, size_t rows, size_t width, ddprt_stream *stream);

    void (*layer_norm)(float *y, ddprt_moments *moments, const float *x, const float *weight, const float *bias,
                       float eps, bool centered, size_t rows, size_t width, ddprt_stream *stream);
    void (*layer_norm_backward)(float *grad_input, const float *grad_output, ddprt_layer_norm_input of,
                                const float *weight, bool centered, bool accumulate, ddprt_stream *stream);
    /* There may be no rows. */
    void (*layer_norm_weight_gradient)(float *grad_weight, const float *grad_output, ddprt_layer_norm_input of,
                                       bool accumulate, ddprt_stream *stream);

    /* y may be x. */
    void (*rotate)(float *y, const float *x, ddprt_rotation rotation, ddprt_stream *stream);

    void (*attend)(float *y, float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream);
    void (*attend_backward)(ddprt_attention_gradients grads, const float *grad_output, const float *y,
                            const float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream);
} ddprt_sequence_kernels;

/* clang-format off */
#define DDPRT_FOR_EACH_SEQUENCE_KERNEL(X) \
    X(activate) X(activate_backward) X(swiglu) X(swiglu_backward) X(add) X(dropout) X(softmax) X(softmax_backward) \
    X(layer_norm) X(layer_norm_backward) X(layer_norm_weight_gradient) X(rotate) X(attend) X(attend_backward)
/* clang-format on */
