/* A tensor as tiles, and the operations that take a tile as one. */
#include "tensor/tiles.h"

#include <inttypes.h>

static ddprt_tensor permuted(const ddprt_tensor *x, const int *order) {
    ddprt_tensor layout = *x;
    for (int dim = 0; dim < x->shape.ndim; dim++) {
        layout.shape.sizes[dim] = x->shape.sizes[order[dim]];
        layout.strides[dim] = x->strides[order[dim]];
    }
    return layout;
}

ddprt_tensor ddprt_tensor_in_memory_order(int *order, const ddprt_tensor *x) {
    for (int dim = 0; dim < x->shape.ndim; dim++) {
        int slot = dim;
        for (; slot > 0 && x->strides[order[slot - 1]] < x->strides[dim]; slot--)
            order[slot] = order[slot - 1];
        order[slot] = dim;
    }
    return permuted(x, order);
}

/* Whether the dimensions, in this order, are runs of index, tile, index and tile, with each kind still in its order. */
static bool find_tiling(ddprt_tiling *tiling, const ddprt_tensor *x, const int *order, unsigned dims) {
    size_t sizes[4] = {1, 1, 1, 1};
    int run = 0, last[2] = {-1, -1};
    for (int slot = 0; slot < x->shape.ndim; slot++) {
        int dim = order[slot], is_in_tile = (int)(dims >> dim & 1);
        if (x->shape.sizes[dim] == 1)
            continue;
        run += run % 2 != is_in_tile;
        if (run == 4 || dim < last[is_in_tile])
            return false;
        last[is_in_tile] = dim;
        sizes[run] *= x->shape.sizes[dim];
    }
    *tiling =
        run < 2 ? (ddprt_tiling){1, 1, sizes[0], sizes[1]} : (ddprt_tiling){sizes[0], sizes[1], sizes[2], sizes[3]};
    return true;
}

ddprt_tensor ddprt_tensor_as_tiles(ddprt_tiling *tiling, const ddprt_tensor *x, unsigned dims) {
    int order[DDPRT_MAX_DIMS], count = 0;
    ddprt_tensor layout = ddprt_tensor_in_memory_order(order, x);
    if (ddprt_tensor_is_contiguous(&layout) && find_tiling(tiling, x, order, dims))
        return layout;
    for (unsigned is_in_tile = 0; is_in_tile <= 1; is_in_tile++)
        for (int dim = 0; dim < x->shape.ndim; dim++)
            if ((dims >> dim & 1) == is_in_tile)
                order[count++] = dim;
    find_tiling(tiling, x, order, dims);
    return permuted(x, order);
}

static int64_t largest_divisor(int64_t size, int64_t most) {
    int64_t largest = 1;
    for (int64_t low = 1; low <= most && low * low <= size; low++) {
        if (size % low != 0)
            continue;
        if (size / low <= most)
            return size / low;
        largest = low;
    }
    return largest;
}

ddprt_status ddprt_tensor_tiles(ddprt_tensor **view, const ddprt_tensor *x, int64_t rows, int64_t columns) {
    int ndim = x->shape.ndim;
    if (rows < 1 || columns < 1)
        return ddprt_fail(DDPRT_EINVAL, "a tile cannot be %" PRId64 " by %" PRId64, rows, columns);
    if (ndim > 2 && !ddprt_tensor_is_contiguous(x))
        return ddprt_fail(DDPRT_EINVAL, "the tensor is neither a matrix nor contiguous: clone it first");
    int64_t height = ndim > 1 ? x->shape.sizes[0] : 1, width = 1;
    for (int dim = ndim > 1; dim < ndim; dim++)
        width *= x->shape.sizes[dim];
    int64_t down = ndim == 2 ? x->strides[0] : width, across = ndim == 1 || ndim == 2 ? x->strides[ndim - 1] : 1;
    rows = largest_divisor(height, rows);
    columns = largest_divisor(width, columns);
    ddprt_tensor layout = *x;
    layout.shape = (ddprt_shape){4, {height / rows, width / columns, rows, columns}};
    memcpy(layout.strides, (int64_t[]){rows * down, columns * across, down, across}, 4 * sizeof *layout.strides);
    return ddprt_tensor_share(view, &layout);
}

static unsigned dims_from(int first) {
    return ~0U << first;
}

/* The shape of `picked` values from each tile. */
static ddprt_shape picked_shape(const ddprt_tensor *x, int first, int64_t picked) {
    ddprt_shape shape = x->shape;
    shape.ndim = first + 1;
    shape.sizes[first] = picked;
    return shape;
}

static ddprt_status fill_topk(ddprt_tensor *values, ddprt_tensor *positions, const ddprt_tensor *dense,
                              ddprt_tiling tiling, size_t k, bool by_magnitude) {
    ddprt_operation op = ddprt_operation_begin(dense);
    float *largest = ddprt_operation_write(&op, values, DDPRT_F32);
    int32_t *indices = ddprt_operation_write(&op, positions, DDPRT_I32);
    const float *source = ddprt_operation_read(&op, dense, DDPRT_F32);
    if (tiling.height == 1)
        return DDPRT_RUN(&op, values->count, topk, largest, indices, source, ddprt_tile_count(tiling), tiling.width, k,
                         by_magnitude);
    return DDPRT_RUN(&op, values->count, tiling->topk_tiles, largest, indices, source, tiling, k, by_magnitude);
}

ddprt_status ddprt_tensor_topk_tiles(ddprt_tensor **values, ddprt_tensor **positions, const ddprt_tensor *x, int64_t k,
                                     int first, bool by_magnitude) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    ddprt_tiling tiling;
    ddprt_tensor dense = ddprt_tensor_as_tiles(&tiling, x, dims_from(first));
    size_t size = ddprt_tile_size(tiling);
    if (k < 0 || (size_t)k > size)
        return ddprt_fail(DDPRT_EINVAL, "cannot take the top %" PRId64 " of %zu", k, size);
    if (size > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "%zu values are too many for i32 positions: take them in parts", size);
    ddprt_shape shape = picked_shape(x, first, k);
    *positions = NULL;
    DDPRT_TRY(ddprt_tensor_new(values, x->device, x->dtype, &shape));
    ddprt_status status = ddprt_tensor_new(positions, x->device, DDPRT_I32, &shape);
    if (status == DDPRT_OK)
        status = fill_topk(*values, *positions, &dense, tiling, k, by_magnitude);
    return ddprt_tensor_deliver(values, ddprt_tensor_deliver(positions, status));
}

/* Fills in all of the lookup but its positions, and gives the shape of what it picks. */
static ddprt_status plan_lookup(ddprt_lookup *lookup, ddprt_shape *shape, const ddprt_tensor *x,
                                const ddprt_tensor *positions, int first) {
    if (positions->dtype != DDPRT_I32 && positions->dtype != DDPRT_I64)
        return ddprt_fail(DDPRT_EINVAL, "positions must be i32 or i64, not %s", ddprt_dtype_name(positions->dtype));
    int ndim = positions->shape.ndim;
    *shape = picked_shape(x, first, ndim > 0 ? positions->shape.sizes[ndim - 1] : 1);
    if (ndim != 1 && !ddprt_shape_equals(shape, &positions->shape))
        return ddprt_fail(DDPRT_EINVAL, "positions of shape %s must be a vector, or have a shape like %s",
                          DDPRT_SHAPE_OF(positions), ddprt_shape_describe(shape).text);
    *lookup = (ddprt_lookup){.picked = shape->sizes[first], .dtype = positions->dtype, .shared = ndim == 1};
    return DDPRT_OK;
}

/* Gives x's elements as they lie in memory, and the new flat positions in those that `positions` pick. */
static ddprt_status locate(ddprt_tensor **offsets, ddprt_tensor *dense, const ddprt_tensor *x,
                           const ddprt_tensor *positions, int first) {
    ddprt_lookup lookup;
    ddprt_shape shape;
    DDPRT_TRY(plan_lookup(&lookup, &shape, x, positions, first));
    ddprt_tiling tiling;
    *dense = ddprt_tensor_as_tiles(&tiling, x, dims_from(first));
    DDPRT_TRY(ddprt_tensor_new(offsets, x->device, DDPRT_I64, &shape));
    ddprt_operation op = ddprt_operation_begin(x);
    int64_t *located = ddprt_operation_write(&op, *offsets, DDPRT_I64);
    lookup.positions = ddprt_operation_read(&op, positions, positions->dtype);
    return ddprt_tensor_deliver(offsets, DDPRT_RUN(&op, (*offsets)->count, tiling->locate, located, &lookup, tiling));
}

ddprt_status ddprt_tensor_gather_tiles(ddprt_tensor **values, const ddprt_tensor *x, const ddprt_tensor *positions,
                                       int first) {
    ddprt_tensor *offsets, dense;
    DDPRT_TRY(locate(&offsets, &dense, x, positions, first));
    ddprt_status status = ddprt_tensor_gather(values, &dense, offsets, DDPRT_FLAT);
    ddprt_tensor_free(offsets);
    return status;
}

ddprt_status ddprt_tensor_scatter_tiles(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values,
                                        int first, bool add) {
    ddprt_tensor *offsets, dense;
    DDPRT_TRY(locate(&offsets, &dense, x, positions, first));
    ddprt_status status = ddprt_tensor_scatter(&dense, offsets, values, DDPRT_FLAT, add);
    ddprt_tensor_free(offsets);
    return status;
}

ddprt_status ddprt_tensor_scatter_mean(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values,
                                       int first) {
    ddprt_lookup lookup;
    ddprt_tensor picked = {0};
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    DDPRT_TRY(ddprt_expect_operand_dtype(x, values));
    if (first == DDPRT_FLAT) {
        ddprt_tensor listed = {.dtype = positions->dtype, .shape = {1, {(int64_t)positions->count}}};
        first = 0;
        DDPRT_TRY(plan_lookup(&lookup, &picked.shape, x, &listed, first));
        picked.shape = positions->shape;
    } else {
        DDPRT_TRY(plan_lookup(&lookup, &picked.shape, x, positions, first));
    }
    DDPRT_TRY(ddprt_expect_scattered(&picked, values));
    if (lookup.picked > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "%zu positions are too many for one call", lookup.picked);
    ddprt_tiling tiling;
    ddprt_tensor dense = ddprt_tensor_as_tiles(&tiling, x, dims_from(first));
    bool was_finite = ddprt_tensor_is_known_finite(&dense);
    ddprt_operation op = ddprt_operation_begin(x);
    float *target = ddprt_operation_update(&op, &dense, DDPRT_F32);
    const float *source = ddprt_operation_read(&op, values, DDPRT_F32);
    ddprt_count_only_picked(x, DDPRT_F32, picked.count, 2);
    lookup.one_value = values->count == 1;
    lookup.positions = ddprt_operation_read(&op, positions, positions->dtype);
    if (ddprt_operation_is_due(&op, picked.count))
        op.kernels->tiling->scatter_mean(target, source, &lookup, tiling, op.stream);
    return ddprt_operation_end_finite(&op, &dense,
                                      was_finite && ddprt_operation_is_bounded(&op, source, values->count));
}

static unsigned repeated_dims(const ddprt_tensor *x) {
    unsigned dims = 0;
    for (int dim = 0; dim < x->shape.ndim; dim++)
        dims |= (unsigned)(x->strides[dim] == 0 && x->shape.sizes[dim] > 1) << dim;
    return dims;
}

bool ddprt_tensor_is_broadcast(const ddprt_tensor *x, const ddprt_tensor *other) {
    return other && x->count > 1 && repeated_dims(other) && !ddprt_is_integer(x->dtype) &&
           ddprt_shape_equals(&x->shape, &other->shape);
}

ddprt_status ddprt_tensor_broadcast(ddprt_tensor *x, ddprt_binary binary, const ddprt_tensor *other, double scale) {
    unsigned dims = repeated_dims(other);
    ddprt_tiling tiling;
    ddprt_tensor dense = ddprt_tensor_as_tiles(&tiling, x, dims), distinct = *other;
    for (int dim = 0; dim < other->shape.ndim; dim++)
        distinct.shape.sizes[dim] = dims >> dim & 1 ? 1 : other->shape.sizes[dim];
    distinct.count = ddprt_tile_count(tiling);
    ddprt_operation op = ddprt_operation_begin(x);
    float *values = binary == DDPRT_ASSIGN ? ddprt_operation_write(&op, &dense, DDPRT_F32)
                                           : ddprt_operation_update(&op, &dense, DDPRT_F32);
    const float *each = ddprt_operation_read(&op, &distinct, DDPRT_F32);
    return DDPRT_RUN(&op, x->count, tiling->broadcast, values, binary, each, (float)scale, tiling);
}
