/* The kernels for activations, layer norm, dropout and attention, under the rules of kernels.h.
 * runtime/internal/sequence.h says what each computes. */
#pragma once

#include "kernels.h"

typedef struct {
    float mean, scale; /* the scale is the reciprocal of the deviation */
} ddprt_moments;

/* The input of a layer norm, and the moments that its forward pass saved. */
typedef struct {
    const float *x;
    const ddprt_moments *moments;
    size_t rows, width;
} ddprt_layer_norm_input;

typedef struct {
    const float *qkv; /* [batch][length][3][heads][depth] */
    size_t batch, length, depth;
    ddprt_attention settings;
} ddprt_attention_input;

typedef struct ddprt_sequence_kernels {
    void (*activate)(float *y, const float *x, ddprt_activation activation, size_t count, ddprt_stream *stream);
    void (*activate_backward)(float *gradient, const float *saved, ddprt_activation activation, size_t count,
                              ddprt_stream *stream);
    void (*add)(float *sum, const float *a, const float *b, float scale, size_t count, ddprt_stream *stream);
    /* y may be x. */
    void (*dropout)(float *y, const float *x, ddprt_dropout_options dropout, size_t count, ddprt_stream *stream);

    void (*softmax)(float *y, const float *x, size_t rows, size_t width, ddprt_stream *stream);
    void (*softmax_backward)(float *gradient, const float *y, size_t rows, size_t width, ddprt_stream *stream);

    void (*layer_norm)(float *y, ddprt_moments *moments, const float *x, const float *weight, const float *bias,
                       float eps, size_t rows, size_t width, ddprt_stream *stream);
    void (*layer_norm_backward)(float *grad_input, const float *grad_output, ddprt_layer_norm_input of,
                                const float *weight, bool accumulate, ddprt_stream *stream);
    /* There may be no rows. */
    void (*layer_norm_weight_gradient)(float *grad_weight, const float *grad_output, ddprt_layer_norm_input of,
                                       bool accumulate, ddprt_stream *stream);

    void (*attend)(float *y, float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream);
    void (*attend_backward)(float *grad_qkv, const float *grad_output, const float *y, const float *log_sums,
                            const ddprt_attention_input *of, ddprt_stream *stream);
} ddprt_sequence_kernels;

/* clang-format off */
#define DDPRT_FOR_EACH_SEQUENCE_KERNEL(X) \
    X(activate) X(activate_backward) X(add) X(dropout) X(softmax) X(softmax_backward) \
    X(layer_norm) X(layer_norm_backward) X(layer_norm_weight_gradient) X(attend) X(attend_backward)
/* clang-format on */
