/* For the bindings: activations, layer norm, dropout and attention. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

/* ---- Elementwise layers ---- */

ddprt_status ddprt_activate(ddprt_tensor *y, const ddprt_tensor *x, ddprt_activation activation);
/* Turns y's gradient into x's. `saved` is x for the two GELUs, and y for the others. */
ddprt_status ddprt_activate_backward(ddprt_tensor *gradient, const ddprt_tensor *saved, ddprt_activation activation);

/* sum = a + scale * b, all of one shape. */
ddprt_status ddprt_add(ddprt_tensor *sum, const ddprt_tensor *a, const ddprt_tensor *b, float scale);

/* y may be x. The same call on the gradient is its backward pass. */
ddprt_status ddprt_dropout(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_dropout_options *dropout);

/* ---- Softmax, along the last dimension ---- */

ddprt_status ddprt_softmax(ddprt_tensor *y, const ddprt_tensor *x);
/* Turns y's gradient into x's. */
ddprt_status ddprt_softmax_backward(ddprt_tensor *gradient, const ddprt_tensor *y);

/* ---- Layer norm ----
 * x is [rows, width], and `moments` is [rows, 2]: each row's mean and reciprocal deviation. The weight and the bias
 * may be NULL. With `accumulate`, a gradient is added to what its tensor holds. */

ddprt_status ddprt_layer_norm(ddprt_tensor *y, ddprt_tensor *moments, const ddprt_tensor *x, const ddprt_tensor *weight,
                              const ddprt_tensor *bias, float eps);
ddprt_status ddprt_layer_norm_backward(ddprt_tensor *grad_input, const ddprt_tensor *grad_output, const ddprt_tensor *x,
                                       const ddprt_tensor *moments, const ddprt_tensor *weight, bool accumulate);
ddprt_status ddprt_layer_norm_weight_gradient(ddprt_tensor *grad_weight, const ddprt_tensor *grad_output,
                                              const ddprt_tensor *x, const ddprt_tensor *moments, bool accumulate);

/* ---- Attention ----
 * `qkv` is [batch, length, 3 * width]: each position's query, key and value, each of them head after head. `y` is
 * [batch, length, width], and `log_sums`, the logarithm of each softmax's denominator, is [batch, heads, length]. */

ddprt_status ddprt_attend(ddprt_tensor *y, ddprt_tensor *log_sums, const ddprt_tensor *qkv,
                          const ddprt_attention *settings);
ddprt_status ddprt_attend_backward(ddprt_tensor *grad_qkv, const ddprt_tensor *grad_output, const ddprt_tensor *qkv,
                                   const ddprt_tensor *y, const ddprt_tensor *log_sums,
                                   const ddprt_attention *settings);

#pragma GCC visibility pop
