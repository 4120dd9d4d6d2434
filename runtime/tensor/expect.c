/* Checks of arguments that many operations share. */
#include <inttypes.h>
#include <stdio.h>

#include "element.h"
#include "tensor/tensor.h"

#define MOST_ELEMENTS ((int64_t)1 << 48)

ddprt_shape_text ddprt_shape_describe(const ddprt_shape *shape) {
    ddprt_shape_text described = {"["};
    size_t used = 1;
    for (int dim = 0; dim < shape->ndim; dim++)
        used += snprintf(described.text + used, sizeof described.text - used, "%s%" PRId64, dim ? ", " : "",
                         shape->sizes[dim]);
    described.text[used] = ']';
    return described;
}

ddprt_status ddprt_shape_count(size_t *count, const ddprt_shape *shape) {
    if (shape->ndim < 0 || shape->ndim > DDPRT_MAX_DIMS)
        return ddprt_fail(DDPRT_EINVAL, "a tensor has at most %d dimensions, not %d", DDPRT_MAX_DIMS, shape->ndim);
    int64_t extent = 1; /* with empty dimensions left out, since strides must not overflow either */
    *count = 1;
    for (int dim = 0; dim < shape->ndim; dim++) {
        int64_t size = shape->sizes[dim];
        if (size < 0)
            return ddprt_fail(DDPRT_EINVAL, "the shape %s has a negative size", ddprt_shape_describe(shape).text);
        if (size > MOST_ELEMENTS / extent)
            return ddprt_fail(DDPRT_EINVAL, "the shape %s is too large: a tensor has at most 2^48 elements",
                              ddprt_shape_describe(shape).text);
        extent *= size ? size : 1;
        *count *= size;
    }
    return DDPRT_OK;
}

bool ddprt_shape_equals(const ddprt_shape *a, const ddprt_shape *b) {
    return a->ndim == b->ndim && memcmp(a->sizes, b->sizes, a->ndim * sizeof *a->sizes) == 0;
}

ddprt_status ddprt_tensor_match(const ddprt_tensor *x, const ddprt_tensor *other, const char *other_name) {
    if (x->count == other->count &&
        (x->shape.ndim <= 1 || other->shape.ndim <= 1 || ddprt_shape_equals(&x->shape, &other->shape)))
        return DDPRT_OK;
    return ddprt_fail(DDPRT_EINVAL, "the tensor has shape %s, but %s has shape %s", DDPRT_SHAPE_OF(x), other_name,
                      DDPRT_SHAPE_OF(other));
}

ddprt_status ddprt_tensor_expect_dtype(const ddprt_tensor *x, ddprt_dtype dtype, const char *name) {
    if (x->dtype == dtype)
        return DDPRT_OK;
    return ddprt_fail(DDPRT_EINVAL, "%s must be %s, not %s", name, ddprt_dtype_name(dtype), ddprt_dtype_name(x->dtype));
}

ddprt_status ddprt_tensor_expect_float(const ddprt_tensor *x, const char *name) {
    if (!ddprt_is_integer(x->dtype) && x->dtype != DDPRT_F64)
        return DDPRT_OK;
    return ddprt_fail(DDPRT_EINVAL, "%s must be f32, f16 or bf16, not %s", name, ddprt_dtype_name(x->dtype));
}

ddprt_status ddprt_tensor_expect_operand(const ddprt_tensor *x, const ddprt_tensor *other, ddprt_dtype dtype,
                                         const char *name) {
    if (!other)
        return DDPRT_OK;
    DDPRT_TRY(ddprt_tensor_expect_dtype(other, dtype, name));
    return ddprt_tensor_match(x, other, name);
}

ddprt_status ddprt_tensor_expect_floats(const ddprt_tensor *x, const ddprt_tensor *other, const char *name) {
    if (!other)
        return DDPRT_OK;
    DDPRT_TRY(ddprt_tensor_expect_float(other, name));
    return ddprt_tensor_match(x, other, name);
}

ddprt_status ddprt_tensor_expect_open(const ddprt_tensor *x) {
    return x->storage ? DDPRT_OK : ddprt_fail(DDPRT_EINVAL, "the tensor is closed");
}

ddprt_status ddprt_tensor_expect_flag(const ddprt_tensor *x) {
    DDPRT_TRY(ddprt_tensor_expect_open(x));
    return x->dtype == DDPRT_I32 && x->count == 1 ? DDPRT_OK : ddprt_fail(DDPRT_EINVAL, "the flag must be one i32");
}

ddprt_status ddprt_tensor_axis(ddprt_axis *axis, const ddprt_tensor *x, int dim) {
    *axis = (ddprt_axis){1, x->count, 1};
    if (dim == DDPRT_FLAT)
        return DDPRT_OK;
    if (dim < 0 || dim >= x->shape.ndim)
        return ddprt_fail(DDPRT_EINVAL, "a tensor of shape %s has no such dimension", DDPRT_SHAPE_OF(x));
    axis->length = x->shape.sizes[dim];
    for (int other = 0; other < x->shape.ndim; other++)
        if (other != dim)
            *(other < dim ? &axis->outer : &axis->inner) *= x->shape.sizes[other];
    return DDPRT_OK;
}
