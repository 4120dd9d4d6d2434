#include "augment.h"
#include "internal/data.h"
#include "tensor/operation.h"

ddprt_status ddprt_crop_and_flip(ddprt_tensor **result, const ddprt_tensor *images, const ddprt_tensor *positions,
                                 const ddprt_augmentation *augmentation) {
    int ndim = images->shape.ndim;
    const int64_t *sizes = images->shape.sizes;
    if (ndim != 3 && ndim != 4)
        return ddprt_fail(DDPRT_EINVAL, "images must have 3 or 4 dimensions, not shape %s", DDPRT_SHAPE_OF(images));
    if (!ddprt_is_integer(positions->dtype) || positions->count != (size_t)sizes[0])
        return ddprt_fail(DDPRT_EINVAL, "images of shape %s need a whole number each", DDPRT_SHAPE_OF(images));
    if (augmentation->padding < 0)
        return ddprt_fail(DDPRT_EINVAL, "the padding must be 0 or more, not %d", augmentation->padding);
    ddprt_image_batch batch = {sizes[0], ndim == 4 ? sizes[1] : 1, sizes[ndim - 2], sizes[ndim - 1],
                               ddprt_dtype_nbytes(images->dtype)};
    DDPRT_TRY(ddprt_tensor_new(result, images->device, images->dtype, &images->shape));
    ddprt_operation op = ddprt_operation_begin(images);
    const void *pixels = ddprt_operation_read(&op, images, images->dtype);
    const int32_t *which = ddprt_operation_read(&op, positions, DDPRT_I32);
    return ddprt_tensor_deliver(result, DDPRT_RUN(&op, images->count, augment->crop_and_flip, (*result)->data, pixels,
                                                  which, batch, *augmentation));
}
