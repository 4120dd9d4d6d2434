/* What a trainer needs: the precision of products, Adam, and moving a parameter. */
#include <math.h>

#include "internal/training.h"
#include "tensor/operation.h"

ddprt_dtype ddprt_device_swap_precision(ddprt_device *device, ddprt_dtype precision) {
    ddprt_stream *stream = ddprt_device_stream(device);
    ddprt_dtype before = stream->precision;
    stream->precision = precision;
    return before;
}

static ddprt_adam_factors factors_of(const ddprt_adam *adam) {
    return (ddprt_adam_factors){.penalty = adam->is_decoupled ? 0 : (float)adam->weight_decay,
                                .shrink = adam->is_decoupled ? (float)(1 - adam->lr * adam->weight_decay) : 1,
                                .mean_rate = (float)(1 - adam->beta1),
                                .square_rate = (float)(1 - adam->beta2),
                                .beta2 = (float)adam->beta2,
                                .step_size = (float)(adam->lr / (1 - pow(adam->beta1, (double)adam->step))),
                                .root_correction = (float)(1 / sqrt(1 - pow(adam->beta2, (double)adam->step))),
                                .eps = (float)adam->eps};
}

ddprt_status ddprt_adam_step(ddprt_tensor *weights, ddprt_tensor *mean, ddprt_tensor *square,
                             const ddprt_tensor *gradients, const ddprt_adam *settings) {
    DDPRT_TRY(ddprt_tensor_expect_float(weights, "the weights"));
    DDPRT_TRY(ddprt_tensor_expect_floats(weights, gradients, "the gradient"));
    DDPRT_TRY(ddprt_tensor_expect_floats(weights, mean, "the first moment"));
    DDPRT_TRY(ddprt_tensor_expect_floats(weights, square, "the second moment"));
    if (settings->step < 1)
        return ddprt_fail(DDPRT_EINVAL, "Adam's steps count from 1");
    ddprt_operation op = ddprt_operation_begin(weights);
    float *values = ddprt_operation_update(&op, weights, DDPRT_F32);
    float *means = ddprt_operation_update(&op, mean, DDPRT_F32);
    float *squares = ddprt_operation_update(&op, square, DDPRT_F32);
    const float *grads = ddprt_operation_read(&op, gradients, DDPRT_F32);
    return DDPRT_RUN(&op, weights->count, adam, values, means, squares, grads, factors_of(settings), weights->count);
}

void ddprt_tensor_trade_places(ddprt_tensor *a, ddprt_tensor *b) {
    if (!a->storage || !b->storage)
        return;
    ddprt_tensor held = *a;
    *a = *b;
    *b = held;
}
