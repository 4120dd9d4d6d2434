/* Layer norm and RMS norm over the rows of a matrix. */
#include "internal/sequence.h"
#include "sequence.h"
#include "tensor/operation.h"

/* `like_x` is the output or a gradient, and `per_column` a parameter or its gradient, or NULL. */
static ddprt_status expect_fit(const ddprt_tensor *x, const ddprt_tensor *moments, const ddprt_tensor *like_x,
                               const ddprt_tensor *per_column) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the input"));
    if (x->shape.ndim != 2 || x->shape.sizes[1] == 0)
        return ddprt_fail(DDPRT_EINVAL, "the input must be [rows, width], not %s", DDPRT_SHAPE_OF(x));
    if (moments->count != 2 * (size_t)x->shape.sizes[0] || like_x->count != x->count)
        return ddprt_fail(DDPRT_EINVAL, "the results do not fit an input of shape %s", DDPRT_SHAPE_OF(x));
    if (per_column && per_column->count != (size_t)x->shape.sizes[1])
        return ddprt_fail(DDPRT_EINVAL, "a parameter of shape %s does not fit rows of shape %s",
                          DDPRT_SHAPE_OF(per_column), DDPRT_SHAPE_OF(x));
    return DDPRT_OK;
}

static float *gradient_operand(ddprt_operation *op, ddprt_tensor *gradient, bool accumulate) {
    return accumulate ? ddprt_operation_update(op, gradient, DDPRT_F32)
                      : ddprt_operation_write(op, gradient, DDPRT_F32);
}

static ddprt_layer_norm_input read_input(ddprt_operation *op, const ddprt_tensor *x, const ddprt_tensor *moments) {
    const float *values = ddprt_operation_read(op, x, DDPRT_F32);
    return (ddprt_layer_norm_input){values, ddprt_operation_read(op, moments, DDPRT_F32), x->shape.sizes[0],
                                    x->shape.sizes[1]};
}

ddprt_status ddprt_layer_norm(ddprt_tensor *y, ddprt_tensor *moments, const ddprt_tensor *x, const ddprt_tensor *weight,
                              const ddprt_tensor *bias, float eps, bool centered) {
    DDPRT_TRY(expect_fit(x, moments, y, weight));
    DDPRT_TRY(expect_fit(x, moments, y, bias));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    ddprt_moments *found = ddprt_operation_write(&op, moments, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    const float *gains = ddprt_operation_read(&op, weight, DDPRT_F32);
    const float *shifts = ddprt_operation_read(&op, bias, DDPRT_F32);
    return DDPRT_RUN(&op, x->count, sequence->layer_norm, results, found, values, gains, shifts, eps, centered,
                     x->shape.sizes[0], x->shape.sizes[1]);
}

ddprt_status ddprt_layer_norm_backward(ddprt_tensor *grad_input, const ddprt_tensor *grad_output, const ddprt_tensor *x,
                                       const ddprt_tensor *moments, const ddprt_tensor *weight, bool centered,
                                       bool accumulate) {
    DDPRT_TRY(expect_fit(x, moments, grad_output, weight));
    DDPRT_TRY(expect_fit(x, moments, grad_input, NULL));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = gradient_operand(&op, grad_input, accumulate);
    const float *grads = ddprt_operation_read(&op, grad_output, DDPRT_F32);
    const float *gains = ddprt_operation_read(&op, weight, DDPRT_F32);
    ddprt_layer_norm_input input = read_input(&op, x, moments);
    return DDPRT_RUN(&op, x->count, sequence->layer_norm_backward, results, grads, input, gains, centered, accumulate);
}

ddprt_status ddprt_layer_norm_weight_gradient(ddprt_tensor *grad_weight, const ddprt_tensor *grad_output,
                                              const ddprt_tensor *x, const ddprt_tensor *moments, bool accumulate) {
    DDPRT_TRY(expect_fit(x, moments, grad_output, grad_weight));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = gradient_operand(&op, grad_weight, accumulate);
    const float *grads = ddprt_operation_read(&op, grad_output, DDPRT_F32);
    ddprt_layer_norm_input input = read_input(&op, x, moments);
    return DDPRT_RUN(&op, grad_weight->count, sequence->layer_norm_weight_gradient, results, grads, input, accumulate);
}
