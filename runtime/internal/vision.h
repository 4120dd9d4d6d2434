/* For the bindings: convolution, pooling and batch norm. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

/* Images here have their channels last: [samples, height, width, channels]. Filters are [outputs, inputs, height,
 * width]. The caller makes the results, and each is overwritten. */

/* Each pair is height and width. In average pooling, a kernel of 0 means adaptive pooling. */
typedef struct {
    int32_t kernel[2], stride[2], padding[2];
} ddprt_window;

/* `bias` may be NULL. */
ddprt_status ddprt_convolve(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_tensor *filters,
                            const ddprt_tensor *bias, const ddprt_window *window);
ddprt_status ddprt_convolve_input_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                           const ddprt_tensor *filters, const ddprt_window *window);
ddprt_status ddprt_convolve_filter_gradient(ddprt_tensor *grad_filters, const ddprt_tensor *grad_output,
                                            const ddprt_tensor *x, const ddprt_window *window);

/* `indices` gets, for each value of y, the pixel of its image that it came from. That is a NaN if there is one, or else
 * the first of the largest. With `rectified` this pools ReLU(x), and a 0 has the index -1. */
ddprt_status ddprt_max_pool(ddprt_tensor *y, ddprt_tensor *indices, const ddprt_tensor *x, const ddprt_window *window,
                            bool rectified);
ddprt_status ddprt_max_pool_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                     const ddprt_tensor *indices, const ddprt_window *window);
/* The padding counts as zeros. */
ddprt_status ddprt_average_pool(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_window *window);
ddprt_status ddprt_average_pool_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                         const ddprt_window *window);

/* The rest take any shape whose last dimension is the channels. A `norm` is [DDPRT_NORM_ROWS, channels]. */

typedef struct {
    const ddprt_tensor *weight, *bias;
    ddprt_tensor *running_mean, *running_variance, *batches;
    double epsilon, momentum;
} ddprt_batch_norm;

/* Fills `norm` from the statistics of x and, if all of those are finite, updates the running ones and counts the batch.
 * With a NULL x, fills it from the running ones. */
ddprt_status ddprt_batch_norm_prepare(ddprt_tensor *norm, const ddprt_tensor *x, const ddprt_batch_norm *layer);
/* y = ReLU(norm(x) + addend), of which `norm`, `addend` and the ReLU may each be left out. */
ddprt_status ddprt_normalize(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_tensor *norm,
                             const ddprt_tensor *addend, bool rectified);
/* Applies the backward pass of the ReLU that gave y to `grad_output`, unless y is NULL. With a `norm`, `sums` [2,
 * channels] then gets the gradients of its weight and of its bias; without, x and `sums` are NULL too. */
ddprt_status ddprt_normalize_backward(ddprt_tensor *grad_output, ddprt_tensor *sums, const ddprt_tensor *y,
                                      const ddprt_tensor *x, const ddprt_tensor *norm);
/* Computes x's gradient from the results of ddprt_normalize_backward. `sums` is NULL if the statistics were not x's
 * own. */
ddprt_status ddprt_batch_norm_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output, const ddprt_tensor *x,
                                       const ddprt_tensor *norm, const ddprt_tensor *sums);

#pragma GCC visibility pop
