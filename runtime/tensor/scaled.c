/* The codec of block-scaled codes. */
#include "scaled.h"

#include "internal/codes.h"
#include "tensor/deferred_check.h"
#include "tensor/operation.h"

static ddprt_status expect_room(ddprt_scaled_layout layout) {
    size_t needed = (layout.count + layout.block - 1) / layout.block;
    if (layout.records >= needed)
        return DDPRT_OK;
    return ddprt_fail(DDPRT_EINVAL, "%zu values in blocks of %zu need a payload of %zu rows, not %zu", layout.count,
                      layout.block, needed, layout.records);
}

static ddprt_status encode(bool *is_finite, ddprt_tensor *payload, ddprt_tensor *residual, const ddprt_tensor *buffer,
                           ddprt_scaled_layout layout) {
    ddprt_operation op = ddprt_operation_begin(buffer);
    const float *before;
    float *kept = ddprt_operation_rewrite(&op, residual, &before);
    const float *x = ddprt_operation_read(&op, buffer, DDPRT_F32);
    *is_finite = ddprt_operation_is_due(&op, layout.records) &&
                 op.kernels->codes->scaled_encode((uint8_t *)payload->data, kept, before, x, layout, op.stream);
    return ddprt_operation_end(&op);
}

/* The encoder finds each block's largest magnitude, and so makes a bucket's check for inf and NaN at no cost. With a
 * residual it cannot, since it would have spoilt that by then. */
static ddprt_status encode_and_check(ddprt_tensor *payload, ddprt_tensor *residual, ddprt_tensor *buffer,
                                     ddprt_scaled_layout layout) {
    ddprt_tensor *flag = residual ? NULL : ddprt_take_deferred_check(buffer);
    bool is_finite;
    ddprt_status status = encode(&is_finite, payload, residual, buffer, layout);
    if (flag && is_finite) {
        ddprt_tensor_note_finite(buffer);
    } else if (flag) {
        status = ddprt_check_finite(buffer, flag);
        if (status == DDPRT_OK)
            status = encode(&is_finite, payload, NULL, buffer, layout);
    }
    ddprt_tensor_free(flag);
    return status;
}

ddprt_status ddprt_scaled_encode(ddprt_tensor **payload, ddprt_tensor *residual, ddprt_tensor *buffer, int format,
                                 size_t block, size_t records) {
    ddprt_scaled_layout layout = {format, block, buffer->count, records};
    DDPRT_TRY(ddprt_tensor_expect_float(buffer, "the buffer"));
    DDPRT_TRY(ddprt_tensor_expect_floats(buffer, residual, "the residual"));
    DDPRT_TRY(expect_room(layout));
    ddprt_shape shape = {2, {(int64_t)records, (int64_t)ddprt_scaled_record_nbytes(format, block)}};
    DDPRT_TRY(ddprt_tensor_new(payload, buffer->device, DDPRT_U8, &shape));
    return ddprt_tensor_deliver(payload, encode_and_check(*payload, residual, buffer, layout));
}

ddprt_status ddprt_scaled_decode(ddprt_tensor *buffer, const ddprt_tensor *payloads, int format, size_t block) {
    DDPRT_TRY(ddprt_tensor_expect_float(buffer, "the buffer"));
    DDPRT_TRY(ddprt_tensor_expect_dtype(payloads, DDPRT_U8, "a payload"));
    int dims = payloads->shape.ndim;
    if (dims != 2 && dims != 3)
        return ddprt_fail(DDPRT_EINVAL, "a payload has 2 dimensions, and a stack of them 3, but this has %d", dims);
    const int64_t *sizes = payloads->shape.sizes;
    size_t senders = dims == 3 ? (size_t)sizes[0] : 1, nbytes = ddprt_scaled_record_nbytes(format, block);
    if ((size_t)sizes[dims - 1] != nbytes)
        return ddprt_fail(DDPRT_EINVAL, "a payload for these options has rows of %zu bytes, not %zu", nbytes,
                          (size_t)sizes[dims - 1]);
    if (senders == 0)
        return ddprt_fail(DDPRT_EINVAL, "there is no mean of no payloads");
    ddprt_scaled_layout layout = {format, block, buffer->count, (size_t)sizes[dims - 2]};
    DDPRT_TRY(expect_room(layout));
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *mean = ddprt_operation_write(&op, buffer, DDPRT_F32);
    const uint8_t *bytes = ddprt_operation_read(&op, payloads, DDPRT_U8);
    bool is_finite = ddprt_operation_is_due(&op, buffer->count) &&
                     op.kernels->codes->scaled_decode(mean, bytes, senders, layout, op.stream);
    return ddprt_operation_end_finite(&op, buffer, is_finite && buffer->dtype == DDPRT_F32);
}
