/* Layouts, and views that change them. */
#include <inttypes.h>

#include "internal/matrices.h"
#include "internal/tiling.h"
#include "tensor/tensor.h"

void ddprt_tensor_lay_out(ddprt_tensor *tensor, const ddprt_shape *shape) {
    tensor->shape = *shape;
    int64_t stride = 1;
    for (int dim = shape->ndim - 1; dim >= 0; dim--) {
        tensor->strides[dim] = stride;
        stride *= shape->sizes[dim];
    }
}

bool ddprt_tensor_is_contiguous(const ddprt_tensor *tensor) {
    int64_t stride = 1;
    for (int dim = tensor->shape.ndim - 1; dim >= 0 && tensor->count > 0; dim--) {
        if (tensor->shape.sizes[dim] != 1 && tensor->strides[dim] != stride)
            return false;
        stride *= tensor->shape.sizes[dim];
    }
    return true;
}

static uintptr_t end_of(const ddprt_tensor *tensor) {
    size_t last = 0;
    for (int dim = 0; dim < tensor->shape.ndim; dim++)
        last += (tensor->shape.sizes[dim] - 1) * tensor->strides[dim];
    return (uintptr_t)tensor->data + (last + 1) * ddprt_dtype_nbytes(tensor->dtype);
}

bool ddprt_tensor_overlaps(const ddprt_tensor *a, const ddprt_tensor *b) {
    return a->count && b->count && (uintptr_t)a->data < end_of(b) && (uintptr_t)b->data < end_of(a);
}

ddprt_tensor ddprt_tensor_with_dim_last(const ddprt_tensor *x, int dim) {
    ddprt_tensor swapped = *x;
    int last = x->shape.ndim - 1;
    if (dim != DDPRT_FLAT) {
        swapped.shape.sizes[dim] = x->shape.sizes[last];
        swapped.shape.sizes[last] = x->shape.sizes[dim];
        swapped.strides[dim] = x->strides[last];
        swapped.strides[last] = x->strides[dim];
    }
    return swapped;
}

ddprt_status ddprt_tensor_view(ddprt_tensor **view, const ddprt_tensor *tensor, const ddprt_shape *shape) {
    ddprt_tensor layout = *tensor;
    if (shape) {
        DDPRT_TRY(ddprt_shape_count(&layout.count, shape));
        if (layout.count != tensor->count)
            return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s cannot be seen as %s", DDPRT_SHAPE_OF(tensor),
                              ddprt_shape_describe(shape).text);
        if (!ddprt_tensor_is_contiguous(tensor))
            return ddprt_fail(DDPRT_EINVAL, "the tensor is not contiguous: clone it first");
        ddprt_tensor_lay_out(&layout, shape);
    }
    return ddprt_tensor_share(view, &layout);
}

int ddprt_tensor_ndim(const ddprt_tensor *x) {
    return x->shape.ndim;
}

ddprt_status ddprt_tensor_view_part(ddprt_tensor **view, const ddprt_tensor *x, int64_t offset,
                                    const ddprt_shape *shape) {
    ddprt_tensor layout = *x;
    DDPRT_TRY(ddprt_shape_count(&layout.count, shape));
    if (!ddprt_tensor_is_contiguous(x))
        return ddprt_fail(DDPRT_EINVAL, "the tensor is not contiguous: clone it first");
    if (offset < 0 || (size_t)offset > x->count || layout.count > x->count - offset)
        return ddprt_fail(DDPRT_EINVAL, "a part of shape %s at offset %" PRId64 " does not fit into %zu elements",
                          ddprt_shape_describe(shape).text, offset, x->count);
    ddprt_tensor_lay_out(&layout, shape);
    if (layout.count)
        layout.data += offset * ddprt_dtype_nbytes(x->dtype);
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_tensor_view_dtype(ddprt_tensor **view, const ddprt_tensor *x, ddprt_dtype dtype) {
    size_t from = ddprt_dtype_nbytes(x->dtype), to = ddprt_dtype_nbytes(dtype);
    ddprt_shape shape = x->shape.ndim > 0 || from == to ? x->shape : (ddprt_shape){1, {1}};
    if (!ddprt_tensor_is_contiguous(x))
        return ddprt_fail(DDPRT_EINVAL, "the tensor is not contiguous: clone it first");
    if (from != to) {
        size_t row_nbytes = shape.sizes[shape.ndim - 1] * from;
        if (row_nbytes % to != 0)
            return ddprt_fail(DDPRT_EINVAL, "the last dimension has %zu bytes, which is not a whole number of %s",
                              row_nbytes, ddprt_dtype_name(dtype));
        shape.sizes[shape.ndim - 1] = (int64_t)(row_nbytes / to);
    }
    if (x->count > 0 && (uintptr_t)x->data % to != 0)
        return ddprt_fail(DDPRT_EINVAL, "the tensor does not start at a multiple of %zu bytes: clone it first", to);
    ddprt_tensor layout = *x;
    layout.dtype = dtype;
    layout.count = x->count * from / to;
    ddprt_tensor_lay_out(&layout, &shape);
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_tensor_narrow(ddprt_tensor **view, const ddprt_tensor *tensor, int dim, int64_t offset,
                                 int64_t length) {
    ddprt_axis axis;
    DDPRT_TRY(ddprt_tensor_axis(&axis, tensor, dim == DDPRT_FLAT ? DDPRT_MAX_DIMS : dim));
    if (offset < 0 || length < 0 || offset > (int64_t)axis.length - length)
        return ddprt_fail(DDPRT_EINVAL,
                          "offset %" PRId64 " and length %" PRId64 " are out of range: that dimension of %s has %zu, "
                          "counted from 0",
                          offset, length, DDPRT_SHAPE_OF(tensor), axis.length);
    ddprt_tensor layout = *tensor;
    layout.shape.sizes[dim] = length;
    layout.count = axis.outer * length * axis.inner;
    if (layout.count)
        layout.data += offset * tensor->strides[dim] * ddprt_dtype_nbytes(tensor->dtype);
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_tensor_permute(ddprt_tensor **view, const ddprt_tensor *tensor, const int *order) {
    ddprt_tensor layout = *tensor;
    unsigned seen = 0;
    for (int dim = 0; dim < tensor->shape.ndim; dim++) {
        int from = order[dim];
        if (from < 0 || from >= tensor->shape.ndim || (seen >> from & 1))
            return ddprt_fail(DDPRT_EINVAL, "the order must name each dimension of %s once", DDPRT_SHAPE_OF(tensor));
        seen |= 1U << from;
        layout.shape.sizes[dim] = tensor->shape.sizes[from];
        layout.strides[dim] = tensor->strides[from];
    }
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_tensor_diagonal(ddprt_tensor **view, const ddprt_tensor *x) {
    if (x->shape.ndim < 2)
        return ddprt_fail(DDPRT_EINVAL, "it needs two or more dimensions, not shape %s", DDPRT_SHAPE_OF(x));
    ddprt_tensor layout = *x;
    int last = --layout.shape.ndim;
    if (x->shape.sizes[last] < x->shape.sizes[last - 1])
        layout.shape.sizes[last - 1] = x->shape.sizes[last];
    layout.strides[last - 1] += x->strides[last];
    DDPRT_TRY(ddprt_shape_count(&layout.count, &layout.shape));
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_tensor_expand(ddprt_tensor **view, const ddprt_tensor *tensor, const ddprt_shape *shape) {
    ddprt_tensor layout = *tensor;
    DDPRT_TRY(ddprt_shape_count(&layout.count, shape));
    layout.shape = *shape;
    int added = shape->ndim - tensor->shape.ndim;
    bool fits = added >= 0;
    for (int dim = 0; fits && dim < shape->ndim; dim++) {
        bool repeated = dim < added || tensor->shape.sizes[dim - added] == 1;
        fits = repeated || tensor->shape.sizes[dim - added] == shape->sizes[dim];
        layout.strides[dim] = repeated ? 0 : tensor->strides[dim - added];
    }
    if (!fits)
        return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s cannot be expanded to %s", DDPRT_SHAPE_OF(tensor),
                          ddprt_shape_describe(shape).text);
    return ddprt_tensor_share(view, &layout);
}
