/* Copies between layouts, dtypes and devices. */
#include "tensor/operation.h"

/* Drops dimensions of size 1, and joins those that both sides step through evenly. */
static ddprt_strided strided_layout(const ddprt_tensor *dst, const ddprt_tensor *src) {
    ddprt_strided layout = {0};
    for (int dim = 0; dim < dst->shape.ndim; dim++) {
        int64_t size = dst->shape.sizes[dim];
        if (size == 1)
            continue;
        int last = layout.ndim - 1;
        if (last >= 0 && layout.dst_strides[last] == dst->strides[dim] * size &&
            layout.src_strides[last] == src->strides[dim] * size)
            size *= layout.sizes[last];
        else
            last = layout.ndim++;
        layout.sizes[last] = size;
        layout.dst_strides[last] = dst->strides[dim];
        layout.src_strides[last] = src->strides[dim];
    }
    return layout;
}

static ddprt_status transfer_through_temporary(const ddprt_tensor *dst, const ddprt_tensor *src, ddprt_dtype dtype) {
    ddprt_tensor *temporary;
    DDPRT_TRY(ddprt_tensor_new(&temporary, dst->device, dtype, &src->shape));
    ddprt_status status = ddprt_tensor_transfer(temporary, src);
    if (status == DDPRT_OK)
        status = ddprt_tensor_transfer(dst, temporary);
    ddprt_tensor_free(temporary);
    return status;
}

static void count_transfer(const ddprt_tensor *dst, const ddprt_tensor *src) {
    ddprt_tensor distinct = *src; /* an expanded view repeats values that stay in the cache */
    for (int dim = 0; dim < src->shape.ndim; dim++)
        distinct.count /= src->strides[dim] == 0 ? src->shape.sizes[dim] : 1;
    ddprt_count_moved(&distinct, src->dtype, 1);
    ddprt_count_moved(dst, dst->dtype, 1);
}

ddprt_status ddprt_tensor_transfer(const ddprt_tensor *dst, const ddprt_tensor *src) {
    if (dst->count == 0)
        return DDPRT_OK;
    const ddprt_kernels *kernels = dst->device->backend.kernels;
    ddprt_stream *stream = ddprt_device_stream(dst->device);
    bool dst_dense = ddprt_tensor_is_contiguous(dst), src_dense = ddprt_tensor_is_contiguous(src);
    if (dst_dense && src_dense) {
        count_transfer(dst, src);
        kernels->convert(dst->data, dst->dtype, src->data, src->dtype, dst->count, stream);
        return ddprt_device_check(dst->device);
    }
    ddprt_tensor to = *dst, from = *src;
    if (dst_dense)
        ddprt_tensor_lay_out(&to, &src->shape);
    else if (src_dense)
        ddprt_tensor_lay_out(&from, &dst->shape);
    if (dst->dtype != src->dtype || !ddprt_shape_equals(&to.shape, &from.shape))
        return transfer_through_temporary(dst, src, src_dense ? dst->dtype : src->dtype);
    count_transfer(dst, src);
    ddprt_strided layout = strided_layout(&to, &from);
    kernels->copy_strided(dst->data, src->data, ddprt_dtype_nbytes(dst->dtype), &layout, stream);
    return ddprt_device_check(dst->device);
}

/* The narrower dtype crosses the bus. */
static ddprt_status copy_between_devices(ddprt_tensor *dst, const ddprt_tensor *src) {
    ddprt_dtype sent = ddprt_dtype_nbytes(dst->dtype) < ddprt_dtype_nbytes(src->dtype) ? dst->dtype : src->dtype;
    ddprt_operation from = ddprt_operation_begin(src), to = ddprt_operation_begin(dst);
    const void *source = ddprt_operation_read(&from, src, sent);
    to.status = from.status;
    void *target = ddprt_operation_write(&to, dst, sent);
    size_t nbytes = dst->count * ddprt_dtype_nbytes(sent);
    if (ddprt_operation_is_due(&to, nbytes))
        to.status = from.device->backend.is_host ? to.device->backend.upload(target, source, nbytes, to.stream)
                                                 : from.device->backend.download(target, source, nbytes, from.stream);
    from.status = to.status;
    to.status = ddprt_operation_end(&from);
    return ddprt_operation_end(&to);
}

static ddprt_status copy(ddprt_tensor *dst, const ddprt_tensor *src) {
    ddprt_tensor from = *src;
    if (src->count == 1)
        from = (ddprt_tensor){src->storage, src->device, src->data, src->dtype, dst->count, .shape = dst->shape};
    DDPRT_TRY(ddprt_tensor_match(dst, &from, "the source"));
    if (dst->device != src->device)
        return copy_between_devices(dst, &from);
    DDPRT_TRY(ddprt_tensor_claim(src, false));
    const void *replaced;
    if (dst->storage != src->storage &&
        ddprt_tensor_is_contiguous(&from)) /* nothing may fail after the journal has moved the tensor */
        DDPRT_TRY(ddprt_journal_move(&replaced, dst));
    DDPRT_TRY(ddprt_tensor_claim(dst, true));
    return ddprt_tensor_overlaps(dst, src) ? transfer_through_temporary(dst, &from, src->dtype)
                                           : ddprt_tensor_transfer(dst, &from);
}

ddprt_status ddprt_tensor_copy(ddprt_tensor *dst, const ddprt_tensor *src) {
    DDPRT_TRY(copy(dst, src));
    ddprt_tensor_note_labels(dst, src);
    return DDPRT_OK;
}

static ddprt_status wrap_host(ddprt_tensor **wrapped, const void *host, ddprt_dtype dtype, const ddprt_tensor *like) {
    ddprt_device *cpu;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    return ddprt_tensor_wrap(wrapped, cpu, dtype, &like->shape, (void *)host, NULL, NULL);
}

ddprt_status ddprt_tensor_write(ddprt_tensor *dst, const void *host, ddprt_dtype host_dtype) {
    ddprt_tensor *src;
    DDPRT_TRY(wrap_host(&src, host, host_dtype, dst));
    ddprt_status status = ddprt_tensor_copy(dst, src);
    ddprt_tensor_free(src);
    return status;
}

ddprt_status ddprt_tensor_read(void *host, ddprt_dtype host_dtype, const ddprt_tensor *src) {
    ddprt_tensor *dst;
    DDPRT_TRY(wrap_host(&dst, host, host_dtype, src));
    ddprt_status status = ddprt_tensor_copy(dst, src);
    ddprt_tensor_free(dst);
    return status;
}
