/* Joining tensors. */
#include "internal/tiling.h"
#include "tensor/tensor.h"

static size_t length_of(const ddprt_tensor *part, int dim) {
    return dim == DDPRT_FLAT ? part->count : (size_t)part->shape.sizes[dim];
}

static ddprt_status expect_fit(const ddprt_tensor *part, const ddprt_tensor *first, int index, int dim) {
    if (part->dtype != first->dtype || part->device != first->device)
        return ddprt_fail(DDPRT_EINVAL, "part %d is %s on %s, but the first is %s on %s", index + 1,
                          ddprt_dtype_name(part->dtype), part->device->backend.name, ddprt_dtype_name(first->dtype),
                          first->device->backend.name);
    if (dim == DDPRT_FLAT)
        return DDPRT_OK;
    ddprt_shape wanted = first->shape;
    wanted.sizes[dim] = dim < part->shape.ndim ? part->shape.sizes[dim] : 0;
    if (!ddprt_shape_equals(&wanted, &part->shape))
        return ddprt_fail(DDPRT_EINVAL, "part %d has shape %s, which does not match %s in the other dimensions",
                          index + 1, DDPRT_SHAPE_OF(part), DDPRT_SHAPE_OF(first));
    return DDPRT_OK;
}

static ddprt_status copy_parts(const ddprt_tensor *joined, const ddprt_tensor **parts, int count, int dim) {
    int along = dim == DDPRT_FLAT ? 0 : dim;
    ddprt_tensor place = *joined;
    for (int index = 0; index < count; index++) {
        DDPRT_TRY(ddprt_tensor_claim(parts[index], false));
        place.count = parts[index]->count;
        place.shape.sizes[along] = (int64_t)length_of(parts[index], dim);
        DDPRT_TRY(ddprt_tensor_claim(&place, true));
        DDPRT_TRY(ddprt_tensor_transfer(&place, parts[index]));
        place.data += place.shape.sizes[along] * place.strides[along] * ddprt_dtype_nbytes(place.dtype);
    }
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_cat(ddprt_tensor **joined, const ddprt_tensor **parts, int count, int dim) {
    size_t total = 0;
    for (int index = 0; index < count; index++) {
        DDPRT_TRY(expect_fit(parts[index], parts[0], index, dim));
        total += length_of(parts[index], dim);
        if (total > INT64_MAX) /* expanded views can be that long */
            return ddprt_fail(DDPRT_EINVAL, "the parts are too long to join");
    }
    ddprt_shape shape = dim == DDPRT_FLAT ? (ddprt_shape){.ndim = 1} : parts[0]->shape;
    shape.sizes[dim == DDPRT_FLAT ? 0 : dim] = (int64_t)total;
    DDPRT_TRY(ddprt_tensor_new(joined, parts[0]->device, parts[0]->dtype, &shape));
    return ddprt_tensor_deliver(joined, copy_parts(*joined, parts, count, dim));
}
