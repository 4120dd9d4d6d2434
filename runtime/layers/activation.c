/* Activations, sums, dropout and rotary positions: layers with no parameters, whose result has their input's shape. */
#include "internal/sequence.h"
#include "sequence.h"
#include "tensor/operation.h"

static ddprt_status expect_alike(const ddprt_tensor *x, const ddprt_tensor *result) {
    DDPRT_TRY(ddprt_tensor_expect_float(result, "the result"));
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the input"));
    if (!ddprt_shape_equals(&x->shape, &result->shape))
        return ddprt_fail(DDPRT_EINVAL, "the shapes %s and %s differ", DDPRT_SHAPE_OF(x), DDPRT_SHAPE_OF(result));
    return DDPRT_OK;
}

ddprt_status ddprt_activate(ddprt_tensor *y, const ddprt_tensor *x, ddprt_activation activation) {
    DDPRT_TRY(expect_alike(x, y));
    ddprt_operation op = ddprt_operation_begin(y);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->activate, results, values, activation, y->count);
}

ddprt_status ddprt_activate_backward(ddprt_tensor *gradient, const ddprt_tensor *saved, ddprt_activation activation) {
    DDPRT_TRY(expect_alike(saved, gradient));
    ddprt_operation op = ddprt_operation_begin(gradient);
    float *grads = ddprt_operation_update(&op, gradient, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, saved, DDPRT_F32);
    return DDPRT_RUN(&op, gradient->count, sequence->activate_backward, grads, values, activation, gradient->count);
}

ddprt_status ddprt_swiglu(ddprt_tensor *y, const ddprt_tensor *gate, const ddprt_tensor *up) {
    DDPRT_TRY(expect_alike(gate, up));
    DDPRT_TRY(expect_alike(gate, y));
    ddprt_operation op = ddprt_operation_begin(y);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    const float *gates = ddprt_operation_read(&op, gate, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, up, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->swiglu, results, gates, values, y->count);
}

ddprt_status ddprt_swiglu_backward(ddprt_tensor *gradient, ddprt_tensor *grad_up, const ddprt_tensor *gate,
                                   const ddprt_tensor *up) {
    DDPRT_TRY(expect_alike(gate, up));
    DDPRT_TRY(expect_alike(gate, gradient));
    DDPRT_TRY(expect_alike(up, grad_up));
    ddprt_operation op = ddprt_operation_begin(gradient);
    float *grads = ddprt_operation_update(&op, gradient, DDPRT_F32);
    float *up_grads = ddprt_operation_write(&op, grad_up, DDPRT_F32);
    const float *gates = ddprt_operation_read(&op, gate, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, up, DDPRT_F32);
    return DDPRT_RUN(&op, gate->count, sequence->swiglu_backward, grads, up_grads, gates, values, gate->count);
}

ddprt_status ddprt_add(ddprt_tensor *sum, const ddprt_tensor *a, const ddprt_tensor *b, float scale) {
    DDPRT_TRY(expect_alike(a, sum));
    DDPRT_TRY(expect_alike(b, sum));
    ddprt_operation op = ddprt_operation_begin(sum);
    float *results = ddprt_operation_write(&op, sum, DDPRT_F32);
    const float *first = ddprt_operation_read(&op, a, DDPRT_F32);
    const float *second = ddprt_operation_read(&op, b, DDPRT_F32);
    return DDPRT_RUN(&op, sum->count, sequence->add, results, first, second, scale, sum->count);
}

ddprt_status ddprt_dropout(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_dropout_options *dropout) {
    DDPRT_TRY(expect_alike(x, y));
    if (!(dropout->rate >= 0 && dropout->rate <= 1))
        return ddprt_fail(DDPRT_EINVAL, "the rate must be from 0 to 1, not %g", dropout->rate);
    ddprt_operation op = ddprt_operation_begin(y);
    float *results = x == y ? ddprt_operation_update(&op, y, DDPRT_F32) : ddprt_operation_write(&op, y, DDPRT_F32);
    const float *values = x == y ? results : ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->dropout, results, values, *dropout, y->count);
}

static size_t last_size(const ddprt_tensor *x) {
    return x->shape.ndim ? (size_t)x->shape.sizes[x->shape.ndim - 1] : 1;
}

ddprt_status ddprt_rotate(ddprt_tensor *y, const ddprt_tensor *x, size_t depth, double base, bool inverse) {
    DDPRT_TRY(expect_alike(x, y));
    size_t width = last_size(x);
    if (x->shape.ndim < 2 || depth == 0 || depth % 2 != 0 || width % depth != 0)
        return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s is not positions with heads of an even size, %zu",
                          DDPRT_SHAPE_OF(x), depth);
    size_t length = (size_t)x->shape.sizes[x->shape.ndim - 2];
    ddprt_rotation rotation = {x->count ? x->count / width / length : 0, length, width / depth, depth, base, inverse};
    ddprt_operation op = ddprt_operation_begin(y);
    float *results = x == y ? ddprt_operation_update(&op, y, DDPRT_F32) : ddprt_operation_write(&op, y, DDPRT_F32);
    const float *values = x == y ? results : ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->rotate, results, values, rotation);
}

ddprt_status ddprt_softmax(ddprt_tensor *y, const ddprt_tensor *x) {
    DDPRT_TRY(expect_alike(x, y));
    ddprt_operation op = ddprt_operation_begin(y);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->softmax, results, values, y->count / last_size(y), last_size(y));
}

ddprt_status ddprt_softmax_backward(ddprt_tensor *gradient, const ddprt_tensor *y) {
    DDPRT_TRY(expect_alike(y, gradient));
    ddprt_operation op = ddprt_operation_begin(gradient);
    float *grads = ddprt_operation_update(&op, gradient, DDPRT_F32);
    const float *shares = ddprt_operation_read(&op, y, DDPRT_F32);
    return DDPRT_RUN(&op, y->count, sequence->softmax_backward, grads, shares, y->count / last_size(y), last_size(y));
}
