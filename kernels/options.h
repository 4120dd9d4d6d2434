/* The options that the bindings fill in and the kernels read. The FFI's declarations include this header. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

typedef struct {
    float lr, momentum, weight_decay;
    bool nesterov;
} ddprt_sgd;

typedef struct {
    int32_t ignore_index;
    float label_smoothing;
} ddprt_cross_entropy_options;

typedef enum { DDPRT_RELU, DDPRT_GELU, DDPRT_GELU_TANH, DDPRT_TANH, DDPRT_SIGMOID } ddprt_activation;

/* Dropout zeroes each value with probability `rate`, and scales the rest by 1 / (1 - rate). The same options zero the
 * same values. */
typedef struct {
    float rate;
    uint64_t key, draw;
} ddprt_dropout_options;

typedef struct {
    size_t heads;
    bool causal;
    ddprt_dropout_options dropout; /* applies to the softmax's results */
} ddprt_attention;

/* The rows of a batch norm's table, `norm`, which stands for (x - mean) * inverse deviation * weight + bias. */
enum { DDPRT_NORM_MEAN, DDPRT_NORM_INVERSE_DEVIATION, DDPRT_NORM_WEIGHT, DDPRT_NORM_BIAS, DDPRT_NORM_ROWS };

typedef struct {
    int padding; /* zeros on every side, within which the crop lies at random */
    bool flip;   /* left to right, for half of the images */
    uint64_t key, draw;
} ddprt_augmentation;

#pragma GCC visibility pop
