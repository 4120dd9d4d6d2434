/* Operations that sum: statistics and matrix products. */
#include <math.h>

#include "tensor/operation.h"

ddprt_status ddprt_tensor_statistic(ddprt_tensor *out, ddprt_statistic statistic, const ddprt_tensor *x,
                                    const ddprt_tensor *y, double p) {
    ddprt_dtype dtype;
    DDPRT_TRY(ddprt_arithmetic_dtype(&dtype, x));
    DDPRT_TRY(ddprt_tensor_expect_open(x));
    if (out->count != 1)
        return ddprt_fail(DDPRT_EINVAL, "`out` must have one element, but has shape %s", DDPRT_SHAPE_OF(out));
    if (statistic == DDPRT_STAT_NORM && !(p >= 0))
        return ddprt_fail(DDPRT_EINVAL, "p must be 0 or more, not %g", p);
    if (statistic == DDPRT_STAT_DOT) {
        DDPRT_TRY(y ? ddprt_tensor_match(x, y, "its operand") : ddprt_fail(DDPRT_EINVAL, "it needs a second tensor"));
        DDPRT_TRY(ddprt_expect_operand_dtype(x, y));
    }
    if (x->count == 0 && statistic >= DDPRT_STAT_MEAN && statistic <= DDPRT_STAT_MAX)
        return ddprt_fail(DDPRT_EINVAL, "the tensor is empty");
    if (x->count == 0)
        return ddprt_tensor_write(out, &(double){0}, DDPRT_F64);
    ddprt_operation op = ddprt_operation_begin(x);
    double *result = ddprt_operation_write(&op, out, DDPRT_F64);
    const void *first = ddprt_operation_read(&op, x, dtype), *second = ddprt_operation_read(&op, y, dtype);
    return DDPRT_RUN(&op, x->count, statistic, result, statistic, first, second, dtype, p, x->count);
}

ddprt_status ddprt_tensor_sum_along(ddprt_tensor *out, const ddprt_tensor *x, int dim, bool accumulate) {
    ddprt_axis axis;
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    DDPRT_TRY(ddprt_tensor_expect_float(out, "`out`"));
    DDPRT_TRY(ddprt_tensor_axis(&axis, x, dim));
    if (out->count != axis.outer * axis.inner)
        return ddprt_fail(DDPRT_EINVAL, "`out` must have %zu elements, but has shape %s", axis.outer * axis.inner,
                          DDPRT_SHAPE_OF(out));
    if (axis.length == 0)
        return ddprt_tensor_binary(out, accumulate ? DDPRT_ADD : DDPRT_ASSIGN, NULL, 0);
    ddprt_operation op = ddprt_operation_begin(x);
    float *sums = accumulate ? ddprt_operation_update(&op, out, DDPRT_F32) : ddprt_operation_write(&op, out, DDPRT_F32);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, x->count, sum_along, sums, values, axis, accumulate);
}

static ddprt_status expect_product(const ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b) {
    DDPRT_TRY(ddprt_tensor_expect_float(a, "the left matrix"));
    DDPRT_TRY(ddprt_tensor_expect_float(b, "the right matrix"));
    DDPRT_TRY(ddprt_tensor_expect_float(c, "the product"));
    int last = a->shape.ndim - 1;
    bool fits = last >= 1 && b->shape.ndim == a->shape.ndim && a->shape.sizes[last] == b->shape.sizes[last - 1];
    for (int dim = 0; fits && dim < last - 1; dim++)
        fits = a->shape.sizes[dim] == b->shape.sizes[dim];
    if (!fits)
        return ddprt_fail(DDPRT_EINVAL, "cannot multiply shapes %s and %s", DDPRT_SHAPE_OF(a), DDPRT_SHAPE_OF(b));
    ddprt_shape shape = a->shape;
    shape.sizes[last] = b->shape.sizes[last];
    if (!ddprt_shape_equals(&shape, &c->shape))
        return ddprt_fail(DDPRT_EINVAL, "the product has shape %s, but `out` has shape %s",
                          ddprt_shape_describe(&shape).text, DDPRT_SHAPE_OF(c));
    return DDPRT_OK;
}

/* A transposed view of dense matrices is multiplied where it lies. */
static const float *read_matrices(bool *transposed, ddprt_operation *op, const ddprt_tensor *x, ddprt_dtype dtype) {
    ddprt_tensor flipped = ddprt_tensor_with_dim_last(x, x->shape.ndim - 2);
    *transposed = !ddprt_tensor_is_contiguous(x) && ddprt_tensor_is_contiguous(&flipped);
    const ddprt_tensor *dense = *transposed ? &flipped : x;
    return dtype == DDPRT_F32 ? ddprt_operation_read_factor(op, dense) : ddprt_operation_read(op, dense, dtype);
}

ddprt_status ddprt_tensor_matmul(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b, double alpha,
                                 double beta) {
    DDPRT_TRY(expect_product(c, a, b));
    int last = a->shape.ndim - 1;
    ddprt_product product = {.m = a->shape.sizes[last - 1],
                             .n = b->shape.sizes[last],
                             .k = a->shape.sizes[last],
                             .alpha = (float)alpha,
                             .beta = (float)beta};
    if (c->count == 0 || product.k == 0)
        return ddprt_tensor_binary(c, beta == 0 ? DDPRT_ASSIGN : DDPRT_MUL, NULL, beta);
    product.batch = c->count / (product.m * product.n);
    ddprt_operation op = ddprt_operation_begin(c);
    product.c =
        product.beta == 0 ? ddprt_operation_write(&op, c, DDPRT_F32) : ddprt_operation_update(&op, c, DDPRT_F32);
    product.factor_dtype = op.device->backend.is_host ? DDPRT_F32 : op.stream->precision;
    product.a = read_matrices(&product.a_transposed, &op, a, product.factor_dtype);
    product.b = read_matrices(&product.b_transposed, &op, b, product.factor_dtype);
    return DDPRT_RUN(&op, c->count, matmul, &product);
}
