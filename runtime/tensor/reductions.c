/* Operations that sum: statistics and matrix products. */
#include <math.h>

#include "internal/matrices.h"
#include "tensor/tiles.h"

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

/* Plans the passes over the tiles, of which the second refers to the first's result. Returns how many there are. */
static int plan_folds(ddprt_tile_fold folds[2], ddprt_reduce_op op, double size, double p) {
    folds[0] = (ddprt_tile_fold){.kind = DDPRT_FOLD_SUM, .divisor = 1};
    folds[1] = (ddprt_tile_fold){.kind = DDPRT_FOLD_POWERS, .has_reference = true, .p = p};
    switch (op) {
    case DDPRT_REDUCE_SUM: return 1;
    case DDPRT_REDUCE_MEAN: folds[0].divisor = size; return 1;
    case DDPRT_REDUCE_MIN: folds[0].kind = DDPRT_FOLD_MIN; return 1;
    case DDPRT_REDUCE_MAX: folds[0].kind = DDPRT_FOLD_MAX; return 1;
    case DDPRT_REDUCE_NORM:
        folds[0].kind = p == 0   ? DDPRT_FOLD_NONZERO
                        : p == 1 ? DDPRT_FOLD_NORM_1
                        : p == 2 ? DDPRT_FOLD_NORM_2
                                 : DDPRT_FOLD_NORM_INF;
        folds[0].takes_root = p == 2;
        return folds[0].kind == DDPRT_FOLD_NORM_INF && isfinite(p) ? 2 : 1;
    default:
        folds[0].divisor = size;
        folds[1].kind = DDPRT_FOLD_NORM_2;
        folds[1].divisor = fmax(size - p, 0);
        folds[1].takes_root = op == DDPRT_REDUCE_STD;
        return 2;
    }
}

ddprt_status ddprt_tensor_reduce(ddprt_tensor *out, ddprt_reduce_op op, const ddprt_tensor *x, unsigned dims,
                                 double parameter) {
    DDPRT_TRY(ddprt_tensor_expect_open(x));
    if (x->dtype != DDPRT_U8)
        DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    if (op == DDPRT_REDUCE_NORM && !(parameter >= 0))
        return ddprt_fail(DDPRT_EINVAL, "p must be 0 or more, not %g", parameter);
    ddprt_tiling tiling;
    ddprt_tensor dense = ddprt_tensor_as_tiles(&tiling, x, dims);
    size_t tiles = ddprt_tile_count(tiling), size = ddprt_tile_size(tiling);
    if (out->count != tiles)
        return ddprt_fail(DDPRT_EINVAL, "`out` must have %zu element%s, but has shape %s", tiles, tiles == 1 ? "" : "s",
                          DDPRT_SHAPE_OF(out));
    if (size == 0 && op != DDPRT_REDUCE_SUM && op != DDPRT_REDUCE_NORM)
        return ddprt_fail(DDPRT_EINVAL, "the tensor, of shape %s, is empty there", DDPRT_SHAPE_OF(x));
    if (size == 0)
        return ddprt_tensor_binary(out, DDPRT_ASSIGN, NULL, 0);
    ddprt_tile_fold folds[2];
    int passes = plan_folds(folds, op, (double)size, parameter);
    ddprt_operation run = ddprt_operation_begin(x);
    double *results = ddprt_operation_write(&run, out, DDPRT_F64);
    const float *values = ddprt_operation_read(&run, &dense, DDPRT_F32);
    if (passes == 2 && ddprt_operation_is_due(&run, tiles)) {
        run.kernels->tiling->fold_tiles(results, values, tiling, folds[0], run.stream);
        run.status = ddprt_device_check(run.device);
    }
    return DDPRT_RUN(&run, tiles, tiling->fold_tiles, results, values, tiling, folds[passes - 1]);
}

static ddprt_status expect_product(const ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b) {
    DDPRT_TRY(ddprt_tensor_expect_float(a, "the left matrix"));
    DDPRT_TRY(ddprt_tensor_expect_float(b, "the right matrix"));
    DDPRT_TRY(ddprt_tensor_expect_float(c, "the product"));
    int left = a->shape.ndim, right = b->shape.ndim;
    bool fits = left >= 2 && right >= 2 && (left == right || left == 2 || right == 2) &&
                a->shape.sizes[left - 1] == b->shape.sizes[right - 2];
    for (int dim = 0; fits && left == right && dim < left - 2; dim++)
        fits = a->shape.sizes[dim] == b->shape.sizes[dim];
    if (!fits)
        return ddprt_fail(DDPRT_EINVAL, "cannot multiply shapes %s and %s", DDPRT_SHAPE_OF(a), DDPRT_SHAPE_OF(b));
    ddprt_shape shape = left >= right ? a->shape : b->shape;
    shape.sizes[shape.ndim - 2] = a->shape.sizes[left - 2];
    shape.sizes[shape.ndim - 1] = b->shape.sizes[right - 1];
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

static ddprt_status multiply(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b, double alpha, double beta,
                             bool reproducible, bool symmetric) {
    DDPRT_TRY(expect_product(c, a, b));
    if (symmetric && c->shape.sizes[c->shape.ndim - 1] != c->shape.sizes[c->shape.ndim - 2])
        return ddprt_fail(DDPRT_EINVAL, "a symmetric product must be square, not of shape %s", DDPRT_SHAPE_OF(c));
    int last = a->shape.ndim - 1;
    ddprt_product product = {.m = a->shape.sizes[last - 1],
                             .n = b->shape.sizes[b->shape.ndim - 1],
                             .k = a->shape.sizes[last],
                             .alpha = (float)alpha,
                             .beta = (float)beta,
                             .a_shared = a->shape.ndim < c->shape.ndim,
                             .b_shared = b->shape.ndim < c->shape.ndim,
                             .reproducible = reproducible,
                             .symmetric = symmetric};
    if (c->count == 0 || product.k == 0)
        return ddprt_tensor_binary(c, beta == 0 ? DDPRT_ASSIGN : DDPRT_MUL, NULL, beta);
    product.batch = c->count / (product.m * product.n);
    ddprt_operation op = ddprt_operation_begin(c);
    product.c =
        product.beta == 0 ? ddprt_operation_write(&op, c, DDPRT_F32) : ddprt_operation_update(&op, c, DDPRT_F32);
    product.factor_dtype = op.device->backend.is_host ? DDPRT_F32 : op.stream->precision;
    product.a = read_matrices(&product.a_transposed, &op, a, product.factor_dtype);
    product.b = read_matrices(&product.b_transposed, &op, b, product.factor_dtype);
    if (product.b_shared && !product.a_transposed && !symmetric) { /* the batch is one tall matrix */
        product.m *= product.batch;
        product.batch = 1;
    }
    return DDPRT_RUN(&op, c->count, matmul, &product);
}

ddprt_status ddprt_tensor_matmul(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b, double alpha,
                                 double beta) {
    return multiply(c, a, b, alpha, beta, false, false);
}

ddprt_status ddprt_tensor_reproducible_matmul(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b,
                                              double alpha, double beta, bool symmetric) {
    return multiply(c, a, b, alpha, beta, true, symmetric);
}
