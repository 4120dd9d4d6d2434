/* For the bindings: the loss, optimizers, mixed precision and parameter freezing. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

/* Makes products on the current stream round their factors to f16 or bf16, or not at f32. Returns the old setting. */
ddprt_dtype ddprt_device_swap_precision(ddprt_device *device, ddprt_dtype precision);

/* Multiplies `buffer` by `scale`, and does what ddprt_check_finite does, in one pass. */
ddprt_status ddprt_scale_and_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag, float scale);
/* The same, but it may wait for the first use of the buffer or the flag: see deferred_check.h. */
ddprt_status ddprt_defer_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag, float scale);
/* Makes the check that waits, if one does. */
void ddprt_finish_deferred_check(void);
/* After an error: leaves the results of unfinished means as they are. See deferred_division.h. */
void ddprt_drop_deferred_divisions(void);

/* One step of PyTorch's SGD. `velocity` is NULL without momentum. */
ddprt_status ddprt_sgd_step(ddprt_tensor *weights, ddprt_tensor *velocity, const ddprt_tensor *gradients,
                            const ddprt_sgd *settings);

/* For each row of logits: its loss, that loss's gradient, and whether the label has the first largest logit (u8). All
 * three are 0 where the label is `ignore_index`, whatever the logits. `counted` gets the number of the other rows. */
ddprt_status ddprt_cross_entropy(ddprt_tensor *losses, ddprt_tensor *gradient, ddprt_tensor *hits,
                                 ddprt_tensor *counted, const ddprt_tensor *logits, const ddprt_tensor *labels,
                                 const ddprt_cross_entropy_options *options);

typedef struct {
    double lr, beta1, beta2, eps, weight_decay;
    int64_t step;      /* from 1 */
    bool is_decoupled; /* AdamW: decay shrinks the weights, and does not enter the gradient */
} ddprt_adam;

/* As PyTorch defines it. `mean` and `square` are the moments, which start at zero. */
ddprt_status ddprt_adam_step(ddprt_tensor *weights, ddprt_tensor *mean, ddprt_tensor *square,
                             const ddprt_tensor *gradients, const ddprt_adam *settings);

/* Sets `total` to the joint norm of `norms`, both f64. If that is over `most`, it scales the buffer by most / total. */
ddprt_status ddprt_clip(ddprt_tensor *buffer, ddprt_tensor *total, const ddprt_tensor *norms, double most);

/* Swaps the views of two handles, unless one is closed, so that a handle can follow a parameter that moves. */
void ddprt_tensor_trade_places(ddprt_tensor *a, ddprt_tensor *b);

/* ---- Changes since an anchor, and parameter freezing ----
 *
 * `change` has an element for each true one of the mask `active`; without a mask (NULL), for each weight. */

/* change = weights - anchor */
ddprt_status ddprt_pack_change(ddprt_tensor *change, const ddprt_tensor *weights, const ddprt_tensor *anchor,
                               const ddprt_tensor *active);
/* anchor += change; weights = anchor */
ddprt_status ddprt_apply_change(ddprt_tensor *weights, ddprt_tensor *anchor, const ddprt_tensor *change,
                                const ddprt_tensor *active);
/* One check of Adaptive Parameter Freezing, which updates the mask. `mean`, `magnitude` (f32) and `counters` (i32) have
 * its shape, and start as zeros. */
ddprt_status ddprt_check_stability(ddprt_tensor *active, ddprt_tensor *mean, ddprt_tensor *magnitude,
                                   ddprt_tensor *counters, const ddprt_tensor *change, double ema, double threshold);
/* Fills one i64 with a hash of which elements are true, the same on every device. */
ddprt_status ddprt_digest_mask(ddprt_tensor *digest, const ddprt_tensor *mask);

#pragma GCC visibility pop
