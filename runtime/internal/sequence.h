/* For the bindings: activations, norms, dropout, rotary positions and attention. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

/* ---- Elementwise layers ---- */

ddprt_status ddprt_activate(ddprt_tensor *y, const ddprt_tensor *x, ddprt_activation activation);
/* Turns y's gradient into x's. `saved` is x for the two GELUs, and y for the others. */
ddprt_status ddprt_activate_backward(ddprt_tensor *gradient, const ddprt_tensor *saved, ddprt_activation activation);

/* y = silu(gate) * up, all of one shape. */
ddprt_status ddprt_swiglu(ddprt_tensor *y, const ddprt_tensor *gate, const ddprt_tensor *up);
/* Turns y's gradient into gate's, and writes up's. */
ddprt_status ddprt_swiglu_backward(ddprt_tensor *gradient, ddprt_tensor *grad_up, const ddprt_tensor *gate,
                                   const ddprt_tensor *up);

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
 * may be NULL. With `accumulate`, a gradient is added to what its tensor holds. Without `centered` it is RMS norm,
 * which takes each mean to be 0. */

ddprt_status ddprt_layer_norm(ddprt_tensor *y, ddprt_tensor *moments, const ddprt_tensor *x, const ddprt_tensor *weight,
                              const ddprt_tensor *bias, float eps, bool centered);
ddprt_status ddprt_layer_norm_backward(ddprt_tensor *grad_input, const ddprt_tensor *grad_output, const ddprt_tensor *x,
                                       const ddprt_tensor *moments, const ddprt_tensor *weight, bool centered,
                                       bool accumulate);
ddprt_status ddprt_layer_norm_weight_gradient(ddprt_tensor *grad_weight, const ddprt_tensor *grad_output,
                                              const ddprt_tensor *x, const ddprt_tensor *moments, bool accumulate);

/* ---- Rotary positions ----
 * x is [..., length, width], and each row is heads of `depth`. At position p, a head's elements i and i + depth / 2
 * turn by the angle p / base^(2 i / depth). y may be x. The inverse of the gradient is the backward pass. */

ddprt_status ddprt_rotate(ddprt_tensor *y, const ddprt_tensor *x, size_t depth, double base, bool inverse);

/* ---- Attention ----
 * q, k and v are all [batch, heads, length, depth], or all [batch, length, heads * depth]. k and v are alike. They may
 * differ from q in length, and have fewer heads, each for a group of q's. y is like q. If k and v are NULL, and so
 * their gradients, q is [batch, length, 3 * heads * depth] and holds all three, and y is a third as wide. `scale`
 * multiplies the scores. `log_sums`, the logarithm of each softmax's denominator, is [batch, heads, length]. */

ddprt_status ddprt_attend(ddprt_tensor *y, ddprt_tensor *log_sums, const ddprt_tensor *q, const ddprt_tensor *k,
                          const ddprt_tensor *v, float scale, const ddprt_attention *settings);
ddprt_status ddprt_attend_backward(ddprt_tensor *grad_q, ddprt_tensor *grad_k, ddprt_tensor *grad_v,
                                   const ddprt_tensor *grad_output, const ddprt_tensor *y, const ddprt_tensor *log_sums,
                                   const ddprt_tensor *q, const ddprt_tensor *k, const ddprt_tensor *v, float scale,
                                   const ddprt_attention *settings);

#pragma GCC visibility pop
