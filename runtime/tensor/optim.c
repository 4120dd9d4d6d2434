/* What a trainer needs: the precision of products, the optimizers, clipping, and moving a parameter. */
#include <math.h>

#include "internal/training.h"
#include "tensor/operation.h"

ddprt_dtype ddprt_device_swap_precision(ddprt_device *device, ddprt_dtype precision) {
    ddprt_stream *stream = ddprt_device_stream(device);
    ddprt_dtype before = stream->precision;
    stream->precision = precision;
    return before;
}

ddprt_status ddprt_sgd_step(ddprt_tensor *weights, ddprt_tensor *velocity, const ddprt_tensor *gradients,
                            const ddprt_sgd *settings) {
    DDPRT_TRY(ddprt_tensor_expect_float(weights, "the weights"));
    DDPRT_TRY(ddprt_tensor_expect_floats(weights, gradients, "its gradient"));
    DDPRT_TRY(ddprt_tensor_expect_floats(weights, velocity, "its velocity"));
    ddprt_operation op = ddprt_operation_begin(weights);
    const int32_t *skip = ddprt_journal_begin_guarded(weights, velocity, NULL);
    float *values = ddprt_operation_update(&op, weights, DDPRT_F32);
    float *moving = ddprt_operation_update(&op, velocity, DDPRT_F32);
    ddprt_journal_end_guarded();
    const float *grads = ddprt_operation_read(&op, gradients, DDPRT_F32);
    if (!skip)
        return DDPRT_RUN(&op, weights->count, sgd, values, moving, grads, *settings, weights->count);
    if (ddprt_operation_is_due(&op, weights->count))
        op.device->backend.async->guarded->sgd(values, moving, grads, *settings, skip, weights->count, op.stream);
    return ddprt_operation_end(&op);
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
    const int32_t *skip = ddprt_journal_begin_guarded(weights, mean, square);
    float *values = ddprt_operation_update(&op, weights, DDPRT_F32);
    float *means = ddprt_operation_update(&op, mean, DDPRT_F32);
    float *squares = ddprt_operation_update(&op, square, DDPRT_F32);
    ddprt_journal_end_guarded();
    const float *grads = ddprt_operation_read(&op, gradients, DDPRT_F32);
    ddprt_adam_factors by = factors_of(settings);
    if (!skip)
        return DDPRT_RUN(&op, weights->count, adam, values, means, squares, grads, by, weights->count);
    if (ddprt_operation_is_due(&op, weights->count))
        op.device->backend.async->guarded->adam(values, means, squares, grads, by, skip, weights->count, op.stream);
    return ddprt_operation_end(&op);
}

static ddprt_status clip_on_host(ddprt_tensor *buffer, double *total, const double *norms, size_t count, double most) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += norms[i] * norms[i];
    *total = sqrt(squares);
    return *total > most ? ddprt_tensor_binary(buffer, DDPRT_MUL, NULL, most / *total) : DDPRT_OK;
}

ddprt_status ddprt_clip(ddprt_tensor *buffer, ddprt_tensor *total, const ddprt_tensor *norms, double most) {
    ddprt_operation op = ddprt_operation_begin(buffer);
    const ddprt_async *async = op.device->backend.async;
    const int32_t *skip = ddprt_journal_begin_guarded(buffer, NULL, NULL);
    float *values = ddprt_operation_update(&op, async ? buffer : NULL, DDPRT_F32);
    ddprt_journal_end_guarded();
    double *joint = ddprt_operation_write(&op, total, DDPRT_F64);
    const double *each = ddprt_operation_read(&op, norms, DDPRT_F64);
    if (op.status == DDPRT_OK && async)
        async->guarded->clip(values, joint, each, norms->count, most, skip, buffer->count, op.stream);
    else if (op.status == DDPRT_OK)
        op.status = clip_on_host(buffer, joint, each, norms->count, most);
    return ddprt_operation_end(&op);
}

void ddprt_tensor_trade_places(ddprt_tensor *a, ddprt_tensor *b) {
    if (!a->storage || !b->storage)
        return;
    ddprt_tensor held = *a;
    *a = *b;
    *b = held;
}
