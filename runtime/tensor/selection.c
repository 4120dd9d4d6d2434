/* Picking values by mask, by position or by size. */
#include <inttypes.h>

#include "tensor/tiles.h"

/* With a NULL x, packs the positions. */
static ddprt_status pack(ddprt_tensor **packed, ddprt_dtype dtype, const ddprt_tensor *x, const ddprt_tensor *mask,
                         size_t selected) {
    DDPRT_TRY(ddprt_tensor_expect_dtype(mask, DDPRT_U8, "the mask"));
    if (selected > mask->count)
        return ddprt_fail(DDPRT_EINVAL, "a mask of %zu elements cannot select %zu", mask->count, selected);
    DDPRT_TRY(ddprt_tensor_new_flat(packed, mask->device, dtype, selected));
    ddprt_operation op = ddprt_operation_begin(mask);
    const void *values = ddprt_operation_read(&op, x, dtype);
    const uint8_t *chosen = ddprt_operation_read(&op, mask, DDPRT_U8);
    return ddprt_tensor_deliver(packed, DDPRT_RUN(&op, mask->count, pack, (*packed)->data, values, chosen,
                                                  ddprt_dtype_nbytes(dtype), mask->count, selected));
}

ddprt_status ddprt_tensor_pack(ddprt_tensor **packed, const ddprt_tensor *x, const ddprt_tensor *mask,
                               size_t selected) {
    DDPRT_TRY(ddprt_tensor_match(x, mask, "the mask"));
    return pack(packed, x->dtype, x, mask, selected);
}

ddprt_status ddprt_tensor_nonzero(ddprt_tensor **positions, const ddprt_tensor *mask, size_t selected) {
    return pack(positions, mask->count > INT32_MAX ? DDPRT_I64 : DDPRT_I32, NULL, mask, selected);
}

ddprt_status ddprt_tensor_unpack(ddprt_tensor *x, const ddprt_tensor *mask, const ddprt_tensor *packed) {
    DDPRT_TRY(ddprt_tensor_expect_operand(x, mask, DDPRT_U8, "the mask"));
    DDPRT_TRY(ddprt_expect_operand_dtype(x, packed));
    if (packed->count > x->count)
        return ddprt_fail(DDPRT_EINVAL, "%zu packed elements do not fit into %zu", packed->count, x->count);
    ddprt_operation op = ddprt_operation_begin(x);
    void *values = ddprt_operation_update(&op, x, x->dtype);
    const void *source = ddprt_operation_read(&op, packed, x->dtype);
    const uint8_t *chosen = ddprt_operation_read(&op, mask, DDPRT_U8);
    return DDPRT_RUN(&op, x->count, unpack, values, source, chosen, ddprt_dtype_nbytes(x->dtype), x->count,
                     packed->count);
}

/* Fills in all of the lookup but its positions, and gives the shape of what it picks. */
static ddprt_status plan_lookup(ddprt_lookup *lookup, ddprt_shape *shape, const ddprt_tensor *x,
                                const ddprt_tensor *positions, int dim) {
    if (positions->dtype != DDPRT_I32 && positions->dtype != DDPRT_I64)
        return ddprt_fail(DDPRT_EINVAL, "positions must be i32 or i64, not %s", ddprt_dtype_name(positions->dtype));
    *lookup = (ddprt_lookup){.picked = positions->count, .dtype = positions->dtype, .shared = true};
    DDPRT_TRY(ddprt_tensor_axis(&lookup->axis, x, dim));
    *shape = dim == DDPRT_FLAT ? positions->shape : x->shape;
    if (dim == DDPRT_FLAT)
        return DDPRT_OK;
    lookup->shared = positions->shape.ndim == 1;
    if (!lookup->shared && positions->shape.ndim == x->shape.ndim)
        lookup->picked = positions->shape.sizes[dim];
    shape->sizes[dim] = (int64_t)lookup->picked;
    if (!lookup->shared && !ddprt_shape_equals(shape, &positions->shape))
        return ddprt_fail(DDPRT_EINVAL, "positions of shape %s must be a vector, or match %s in the other dimensions",
                          DDPRT_SHAPE_OF(positions), DDPRT_SHAPE_OF(x));
    return DDPRT_OK;
}

void ddprt_count_only_picked(const ddprt_tensor *x, ddprt_dtype dtype, size_t picked, int times) {
    ddprt_count_moved(x, dtype, -times);
    ddprt_count_moved(&(ddprt_tensor){.count = picked}, dtype, times);
}

ddprt_status ddprt_tensor_gather(ddprt_tensor **values, const ddprt_tensor *x, const ddprt_tensor *positions, int dim) {
    ddprt_lookup lookup;
    ddprt_shape shape;
    DDPRT_TRY(plan_lookup(&lookup, &shape, x, positions, dim));
    DDPRT_TRY(ddprt_tensor_new(values, x->device, x->dtype, &shape));
    ddprt_operation op = ddprt_operation_begin(x);
    const void *source = ddprt_operation_read(&op, x, x->dtype);
    ddprt_count_only_picked(x, x->dtype, (*values)->count, 1);
    lookup.positions = ddprt_operation_read(&op, positions, positions->dtype);
    return ddprt_tensor_deliver(values, DDPRT_RUN(&op, (*values)->count, gather, (*values)->data, source,
                                                  ddprt_dtype_nbytes(x->dtype), &lookup));
}

ddprt_status ddprt_expect_scattered(ddprt_tensor *picked, const ddprt_tensor *values) {
    DDPRT_TRY(ddprt_shape_count(&picked->count, &picked->shape));
    if (values->count != 1 && ddprt_tensor_match(picked, values, "") != DDPRT_OK)
        return ddprt_fail(DDPRT_EINVAL, "the positions pick shape %s, but the values have shape %s",
                          DDPRT_SHAPE_OF(picked), DDPRT_SHAPE_OF(values));
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_scatter(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values, int dim,
                                  bool add) {
    ddprt_lookup lookup;
    ddprt_dtype dtype;
    ddprt_tensor picked = {0};
    DDPRT_TRY(ddprt_arithmetic_dtype(&dtype, x));
    DDPRT_TRY(ddprt_expect_operand_dtype(x, values));
    DDPRT_TRY(plan_lookup(&lookup, &picked.shape, x, positions, dim));
    DDPRT_TRY(ddprt_expect_scattered(&picked, values));
    ddprt_operation op = ddprt_operation_begin(x);
    void *target = ddprt_operation_update(&op, x, dtype);
    const void *source = ddprt_operation_read(&op, values, dtype);
    ddprt_count_only_picked(x, dtype, picked.count, 2);
    lookup.one_value = values->count == 1;
    lookup.positions = ddprt_operation_read(&op, positions, positions->dtype);
    return DDPRT_RUN(&op, picked.count, scatter, target, source, dtype, add, &lookup);
}

static ddprt_status fill_topk(ddprt_tensor *values, ddprt_tensor *positions, const ddprt_tensor *x, ddprt_axis axis,
                              size_t k, int dim, bool by_magnitude) {
    ddprt_tensor value_rows = ddprt_tensor_with_dim_last(values, dim),
                 position_rows = ddprt_tensor_with_dim_last(positions, dim);
    ddprt_tensor rows = ddprt_tensor_with_dim_last(x, dim);
    ddprt_operation op = ddprt_operation_begin(x);
    float *largest = ddprt_operation_write(&op, &value_rows, DDPRT_F32);
    int32_t *indices = ddprt_operation_write(&op, &position_rows, DDPRT_I32);
    const float *source = ddprt_operation_read(&op, &rows, DDPRT_F32);
    return DDPRT_RUN(&op, values->count, topk, largest, indices, source, axis.outer * axis.inner, axis.length, k,
                     by_magnitude);
}

ddprt_status ddprt_tensor_topk(ddprt_tensor **values, ddprt_tensor **positions, const ddprt_tensor *x, int64_t k,
                               int dim, bool by_magnitude) {
    ddprt_axis axis;
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    DDPRT_TRY(ddprt_tensor_axis(&axis, x, dim));
    if (k < 0 || (size_t)k > axis.length)
        return ddprt_fail(DDPRT_EINVAL, "cannot take the top %" PRId64 " of %zu", k, axis.length);
    if (axis.length > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "%zu values are too many for i32 positions: take them in parts", axis.length);
    ddprt_shape shape = dim == DDPRT_FLAT ? (ddprt_shape){.ndim = 1} : x->shape;
    shape.sizes[dim == DDPRT_FLAT ? 0 : dim] = k;
    *positions = NULL;
    DDPRT_TRY(ddprt_tensor_new(values, x->device, x->dtype, &shape));
    ddprt_status status = ddprt_tensor_new(positions, x->device, DDPRT_I32, &shape);
    if (status == DDPRT_OK)
        status = fill_topk(*values, *positions, x, axis, k, dim, by_magnitude);
    return ddprt_tensor_deliver(values, ddprt_tensor_deliver(positions, status));
}
