/* Buckets: which parameters share one, and the flat buffers that hold their gradients and weights. */
#include <inttypes.h>
#include <stdlib.h>

#include "tensor/tensor.h"

struct ddprt_bucket {
    ddprt_tensor *gradients, *weights;
    size_t parameter_count;
    struct {
        ddprt_shape shape;
        size_t offset, count;
    } parameters[];
};

size_t ddprt_bucket_assign(size_t *buckets, const size_t *counts, size_t parameter_count, double bucket_mb) {
    size_t bucket = 0, nbytes = 0;
    for (size_t i = parameter_count; i-- > 0;) {
        /* The first bucket is small, so that communication starts early in backward. */
        double limit = (bucket == 0 && bucket_mb > 1 ? 1 : bucket_mb) * (1 << 20);
        buckets[i] = bucket;
        nbytes += counts[i] * sizeof(float);
        if ((double)nbytes >= limit || i == 0) {
            bucket++;
            nbytes = 0;
        }
    }
    return bucket;
}

static ddprt_status new_zeros(ddprt_tensor **zeros, ddprt_device *device, size_t count) {
    DDPRT_TRY(ddprt_tensor_new_flat(zeros, device, DDPRT_F32, count));
    return ddprt_tensor_binary(*zeros, DDPRT_ASSIGN, NULL, 0);
}

static ddprt_status fill_bucket(ddprt_bucket *bucket, ddprt_device *device, const ddprt_shape *shapes) {
    size_t total = 0;
    for (size_t i = 0; i < bucket->parameter_count; i++) {
        DDPRT_TRY(ddprt_shape_count(&bucket->parameters[i].count, &shapes[i]));
        bucket->parameters[i].shape = shapes[i];
        bucket->parameters[i].offset = total;
        DDPRT_TRY(ddprt_shape_count(&total, &(ddprt_shape){1, {(int64_t)(total + bucket->parameters[i].count)}}));
    }
    DDPRT_TRY(new_zeros(&bucket->gradients, device, total));
    return new_zeros(&bucket->weights, device, total);
}

ddprt_status ddprt_bucket_new(ddprt_bucket **bucket, ddprt_device *device, const ddprt_shape *shapes,
                              size_t parameter_count) {
    ddprt_bucket *made = calloc(1, sizeof *made + parameter_count * sizeof *made->parameters);
    DDPRT_TRY(ddprt_expect_memory(made));
    made->parameter_count = parameter_count;
    ddprt_status status = fill_bucket(made, device, shapes);
    if (status == DDPRT_OK)
        *bucket = made;
    else
        ddprt_bucket_free(made);
    return status;
}

void ddprt_bucket_free(ddprt_bucket *bucket) {
    if (!bucket)
        return;
    ddprt_tensor_free(bucket->gradients);
    ddprt_tensor_free(bucket->weights);
    free(bucket);
}

static ddprt_status view_of(ddprt_tensor **view, const ddprt_bucket *bucket, const ddprt_tensor *flat,
                            int64_t parameter) {
    ddprt_tensor layout = *flat;
    if (parameter != DDPRT_FLAT) {
        if ((uint64_t)parameter >= bucket->parameter_count)
            return ddprt_fail(DDPRT_EINVAL, "the bucket has %zu parameters, so none is number %" PRId64,
                              bucket->parameter_count, parameter);
        layout.data += bucket->parameters[parameter].offset * sizeof(float);
        layout.count = bucket->parameters[parameter].count;
        ddprt_tensor_lay_out(&layout, &bucket->parameters[parameter].shape);
    }
    return ddprt_tensor_share(view, &layout);
}

ddprt_status ddprt_bucket_gradient(ddprt_tensor **view, const ddprt_bucket *bucket, int64_t parameter) {
    return view_of(view, bucket, bucket->gradients, parameter);
}

ddprt_status ddprt_bucket_weight(ddprt_tensor **view, const ddprt_bucket *bucket, int64_t parameter) {
    return view_of(view, bucket, bucket->weights, parameter);
}
