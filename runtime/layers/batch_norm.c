/* Batch norm, with the sum and the ReLU that follow it. */
#include "internal/vision.h"
#include "tensor/operation.h"
#include "vision.h"

static ddprt_status find_rows(ddprt_rows *of, const ddprt_tensor *x) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the input"));
    size_t channels = x->shape.ndim > 0 ? x->shape.sizes[x->shape.ndim - 1] : 0;
    if (channels == 0)
        return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s has no channels", DDPRT_SHAPE_OF(x));
    *of = (ddprt_rows){x->count / channels, channels};
    return DDPRT_OK;
}

/* `x` may be NULL. */
static ddprt_status expect_count(const ddprt_tensor *x, size_t count, const char *name) {
    if (x && x->count != count)
        return ddprt_fail(DDPRT_EINVAL, "%s must have %zu elements, but has shape %s", name, count, DDPRT_SHAPE_OF(x));
    return DDPRT_OK;
}

static ddprt_status copy_to_row(ddprt_tensor *norm, int row, const ddprt_tensor *values) {
    ddprt_tensor *view;
    DDPRT_TRY(ddprt_tensor_narrow(&view, norm, 0, row, 1));
    ddprt_status status = ddprt_tensor_copy(view, values);
    ddprt_tensor_free(view);
    return status;
}

/* Buffers that are only read may be read-only. */
static void *running_operand(ddprt_operation *op, const ddprt_tensor *tensor, ddprt_dtype dtype, bool is_updated) {
    return is_updated ? ddprt_operation_update(op, tensor, dtype) : (void *)ddprt_operation_read(op, tensor, dtype);
}

ddprt_status ddprt_batch_norm_prepare(ddprt_tensor *norm, const ddprt_tensor *x, const ddprt_batch_norm *layer) {
    ddprt_rows of;
    DDPRT_TRY(find_rows(&of, x ? x : norm));
    if (x && of.rows < 2)
        return ddprt_fail(DDPRT_EINVAL, "a batch's statistics need more than one value in each channel");
    DDPRT_TRY(expect_count(norm, DDPRT_NORM_ROWS * of.channels, "the norm"));
    DDPRT_TRY(expect_count(layer->running_mean, of.channels, "the running mean"));
    DDPRT_TRY(expect_count(layer->running_variance, of.channels, "the running variance"));
    DDPRT_TRY(expect_count(layer->batches, 1, "the count of batches"));
    DDPRT_TRY(copy_to_row(norm, DDPRT_NORM_WEIGHT, layer->weight));
    DDPRT_TRY(copy_to_row(norm, DDPRT_NORM_BIAS, layer->bias));
    ddprt_operation op = ddprt_operation_begin(norm);
    float *results = ddprt_operation_update(&op, norm, DDPRT_F32);
    ddprt_running_stats running = {.epsilon = layer->epsilon, .momentum = layer->momentum};
    running.mean = running_operand(&op, layer->running_mean, DDPRT_F32, x);
    running.variance = running_operand(&op, layer->running_variance, DDPRT_F32, x);
    running.batches = running_operand(&op, layer->batches, DDPRT_I64, x);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, of.channels, vision->norm_statistics, results, values, running, of);
}

/* `first` gives the shape, which the next two share. Any of the others may be NULL. */
static ddprt_status expect_alike(ddprt_rows *of, const ddprt_tensor *first, const ddprt_tensor *second,
                                 const ddprt_tensor *third, const ddprt_tensor *norm, const ddprt_tensor *sums) {
    DDPRT_TRY(find_rows(of, first));
    DDPRT_TRY(expect_count(second, first->count, "an operand"));
    DDPRT_TRY(expect_count(third, first->count, "an operand"));
    DDPRT_TRY(expect_count(norm, DDPRT_NORM_ROWS * of->channels, "the norm"));
    return expect_count(sums, 2 * of->channels, "the sums");
}

ddprt_status ddprt_normalize(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_tensor *norm,
                             const ddprt_tensor *addend, bool rectified) {
    ddprt_rows of;
    DDPRT_TRY(expect_alike(&of, y, x, addend, norm, NULL));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32), *table = ddprt_operation_read(&op, norm, DDPRT_F32);
    const float *added = ddprt_operation_read(&op, addend, DDPRT_F32);
    return DDPRT_RUN(&op, of.rows, vision->normalize, results, values, table, added, rectified, of);
}

ddprt_status ddprt_normalize_backward(ddprt_tensor *grad_output, ddprt_tensor *sums, const ddprt_tensor *y,
                                      const ddprt_tensor *x, const ddprt_tensor *norm) {
    ddprt_rows of;
    DDPRT_TRY(expect_alike(&of, grad_output, y, x, norm, sums));
    if (norm && (!x || !sums))
        return ddprt_fail(DDPRT_EINVAL, "a norm's gradients need its input, and a tensor for the sums");
    if (of.rows == 0 && sums)
        return ddprt_tensor_binary(sums, DDPRT_ASSIGN, NULL, 0);
    ddprt_operation op = ddprt_operation_begin(grad_output);
    float *grads = ddprt_operation_update(&op, grad_output, DDPRT_F32),
          *totals = ddprt_operation_write(&op, sums, DDPRT_F32);
    const float *results = ddprt_operation_read(&op, y, DDPRT_F32), *values = ddprt_operation_read(&op, x, DDPRT_F32);
    const float *table = ddprt_operation_read(&op, norm, DDPRT_F32);
    return DDPRT_RUN(&op, of.rows, vision->normalize_backward, grads, totals, results, values, table, of);
}

ddprt_status ddprt_batch_norm_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output, const ddprt_tensor *x,
                                       const ddprt_tensor *norm, const ddprt_tensor *sums) {
    ddprt_rows of;
    DDPRT_TRY(expect_alike(&of, grad_input, grad_output, x, norm, sums));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = ddprt_operation_write(&op, grad_input, DDPRT_F32);
    const float *grads = ddprt_operation_read(&op, grad_output, DDPRT_F32),
                *values = ddprt_operation_read(&op, x, DDPRT_F32);
    const float *table = ddprt_operation_read(&op, norm, DDPRT_F32),
                *totals = ddprt_operation_read(&op, sums, DDPRT_F32);
    return DDPRT_RUN(&op, of.rows, vision->norm_gradient, results, grads, values, table, totals, of);
}
