/* The operations that only the training loop needs. */
#include "internal/training.h"
#include "device/comm_stream.h"
#include "element.h"
#include "tensor/deferred_division.h"
#include "tensor/operation.h"

ddprt_status ddprt_cross_entropy(ddprt_tensor *losses, ddprt_tensor *gradient, ddprt_tensor *hits,
                                 ddprt_tensor *counted, const ddprt_tensor *logits, const ddprt_tensor *labels,
                                 const ddprt_cross_entropy_options *options) {
    DDPRT_TRY(ddprt_tensor_expect_float(logits, "the logits"));
    if (logits->shape.ndim != 2 || logits->shape.sizes[1] == 0)
        return ddprt_fail(DDPRT_EINVAL, "the logits must be [samples, classes], not %s", DDPRT_SHAPE_OF(logits));
    if (!ddprt_is_integer(labels->dtype))
        return ddprt_fail(DDPRT_EINVAL, "the labels must be i32, i64 or u8, not %s", ddprt_dtype_name(labels->dtype));
    size_t rows = logits->shape.sizes[0];
    if (labels->count != rows)
        return ddprt_fail(DDPRT_EINVAL, "the logits have shape %s, but the labels have shape %s",
                          DDPRT_SHAPE_OF(logits), DDPRT_SHAPE_OF(labels));
    if (losses->count != rows || hits->count != rows || gradient->count != logits->count || counted->count != 1)
        return ddprt_fail(DDPRT_EINVAL, "the results do not fit logits of shape %s", DDPRT_SHAPE_OF(logits));
    ddprt_operation op = ddprt_operation_begin(logits);
    float *each = ddprt_operation_write(&op, losses, DDPRT_F32),
          *grads = ddprt_operation_write(&op, gradient, DDPRT_F32);
    uint8_t *right = ddprt_operation_write(&op, hits, DDPRT_U8);
    float *count = ddprt_operation_write(&op, counted, DDPRT_F32);
    const float *scores = ddprt_operation_read(&op, logits, DDPRT_F32);
    const int32_t *wanted = ddprt_operation_read(&op, labels, DDPRT_I32);
    return DDPRT_RUN(&op, counted->count, cross_entropy, each, grads, right, count, scores, wanted, *options, rows,
                     logits->shape.sizes[1]);
}

ddprt_status ddprt_scale_and_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag, float scale) {
    DDPRT_TRY(ddprt_tensor_expect_float(buffer, "the buffer"));
    if (scale != 1) /* a product that is finite in f32 could overflow 16 bits */
        DDPRT_TRY(ddprt_tensor_expect_dtype(buffer, DDPRT_F32, "a buffer that is scaled"));
    DDPRT_TRY(ddprt_tensor_expect_flag(flag));
    if (flag->device != buffer->device)
        return ddprt_fail(DDPRT_EINVAL, "the flag and the buffer are on different devices");
    float divisor = scale == 1 ? ddprt_take_deferred_division(buffer) : 1;
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *values = ddprt_operation_update(&op, buffer, DDPRT_F32);
    ddprt_count_moved(buffer, DDPRT_F32, scale == 1 && divisor == 1 ? -1 : 0); /* it writes only what it scales */
    /* The flag is not claimed: it only ever goes up, so there is no need to wait for collectives that carry it. */
    int32_t *raised = (int32_t *)flag->data;
    if (ddprt_operation_is_due(&op, buffer->count) && divisor == 1)
        op.kernels->check_finite(values, raised, scale, buffer->count, op.stream);
    else if (ddprt_operation_is_due(&op, buffer->count))
        op.device->backend.comm_stream->check_and_divide(values, raised, 1, divisor, buffer->count, op.stream);
    DDPRT_TRY(ddprt_operation_end_finite(&op, buffer, true));
    return ddprt_device_note_check(op.device);
}

ddprt_status ddprt_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag) {
    return ddprt_scale_and_check_finite(buffer, flag, 1);
}
