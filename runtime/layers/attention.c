/* Multi-head attention between the positions of a sequence. */
#include "internal/sequence.h"
#include "sequence.h"
#include "tensor/operation.h"

static ddprt_status describe(ddprt_attention_input *input, const ddprt_tensor *qkv, const ddprt_tensor *y,
                             const ddprt_tensor *log_sums, const ddprt_attention *settings) {
    DDPRT_TRY(ddprt_tensor_expect_float(qkv, "the input"));
    const int64_t *sizes = qkv->shape.sizes;
    size_t heads = settings->heads;
    if (qkv->shape.ndim != 3 || heads == 0 || sizes[2] == 0 || sizes[2] % 3 != 0 || (size_t)sizes[2] / 3 % heads != 0)
        return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s is not the queries, keys and values of %zu heads",
                          DDPRT_SHAPE_OF(qkv), heads);
    *input = (ddprt_attention_input){NULL, sizes[0], sizes[1], (size_t)sizes[2] / 3 / heads, *settings};
    if (y->count != qkv->count / 3 || log_sums->count != y->count / input->depth)
        return ddprt_fail(DDPRT_EINVAL, "the results do not fit an input of shape %s", DDPRT_SHAPE_OF(qkv));
    if (!(settings->dropout.rate >= 0 && settings->dropout.rate <= 1))
        return ddprt_fail(DDPRT_EINVAL, "the rate of dropout must be from 0 to 1, not %g", settings->dropout.rate);
    return DDPRT_OK;
}

ddprt_status ddprt_attend(ddprt_tensor *y, ddprt_tensor *log_sums, const ddprt_tensor *qkv,
                          const ddprt_attention *settings) {
    ddprt_attention_input input;
    DDPRT_TRY(describe(&input, qkv, y, log_sums, settings));
    ddprt_operation op = ddprt_operation_begin(qkv);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    float *logs = ddprt_operation_write(&op, log_sums, DDPRT_F32);
    input.qkv = ddprt_operation_read_factor(&op, qkv);
    return DDPRT_RUN(&op, qkv->count, sequence->attend, results, logs, &input);
}

ddprt_status ddprt_attend_backward(ddprt_tensor *grad_qkv, const ddprt_tensor *grad_output, const ddprt_tensor *qkv,
                                   const ddprt_tensor *y, const ddprt_tensor *log_sums,
                                   const ddprt_attention *settings) {
    ddprt_attention_input input;
    DDPRT_TRY(describe(&input, qkv, y, log_sums, settings));
    DDPRT_TRY(ddprt_tensor_match(qkv, grad_qkv, "its gradient"));
    DDPRT_TRY(ddprt_tensor_match(y, grad_output, "its gradient"));
    ddprt_operation op = ddprt_operation_begin(qkv);
    float *results = ddprt_operation_write(&op, grad_qkv, DDPRT_F32);
    const float *grads = ddprt_operation_read_factor(&op, grad_output);
    const float *outputs = ddprt_operation_read(&op, y, DDPRT_F32);
    const float *logs = ddprt_operation_read(&op, log_sums, DDPRT_F32);
    input.qkv = ddprt_operation_read_factor(&op, qkv);
    return DDPRT_RUN(&op, qkv->count, sequence->attend_backward, results, grads, outputs, logs, &input);
}
