/* The DCT and the Hadamard transform. */
#include <inttypes.h>

#include "tensor/tiles.h"

enum { LONGEST_DCT = 4096 }; /* it is a product with a square matrix */

static ddprt_status expect_length(ddprt_transform transform, const ddprt_tensor *x, int dim) {
    int64_t length = x->shape.sizes[dim];
    if (transform == DDPRT_HADAMARD && (length & (length - 1)) != 0)
        return ddprt_fail(DDPRT_EINVAL, "the length must be a power of two, but %s has %" PRId64 " there",
                          DDPRT_SHAPE_OF(x), length);
    if (transform != DDPRT_HADAMARD && length > LONGEST_DCT)
        return ddprt_fail(DDPRT_EINVAL, "the length can be at most %d, but %s has %" PRId64 " there: use `tiles`",
                          LONGEST_DCT, DDPRT_SHAPE_OF(x), length);
    return DDPRT_OK;
}

/* Whether exactly two dimensions that are longer than 1 are transformed, and the second is the last in memory. */
static bool find_tiles(ddprt_tiling *tiling, const ddprt_tensor *dense, const int *order, unsigned dims) {
    size_t sizes[4] = {1, 1, 1, 1};
    int run = 0;
    for (int slot = 0; slot < dense->shape.ndim; slot++) {
        if (dense->shape.sizes[slot] == 1)
            continue;
        if (run == 4)
            return false;
        unsigned is_side = dims >> order[slot] & 1;
        sizes[run + is_side] *= dense->shape.sizes[slot];
        run += is_side ? 2 : 0;
    }
    *tiling = (ddprt_tiling){sizes[0], sizes[1], sizes[2], sizes[3]};
    return run == 4;
}

ddprt_status ddprt_tensor_transform(ddprt_tensor *x, ddprt_transform transform, unsigned dims) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    for (int dim = 0; dim < x->shape.ndim; dim++)
        if (dims >> dim & 1)
            DDPRT_TRY(expect_length(transform, x, dim));
    int order[DDPRT_MAX_DIMS];
    ddprt_tensor dense = ddprt_tensor_in_memory_order(order, x);
    ddprt_operation op = ddprt_operation_begin(x);
    float *values = ddprt_operation_update(&op, &dense, DDPRT_F32);
    ddprt_tiling tiling;
    if (transform != DDPRT_HADAMARD && find_tiles(&tiling, &dense, order, dims))
        return DDPRT_RUN(&op, x->count, tiling->dct_tiles, values, tiling, transform == DDPRT_IDCT);
    for (int slot = 0; slot < x->shape.ndim && ddprt_operation_is_due(&op, x->count); slot++) {
        ddprt_axis axis;
        if (!(dims >> order[slot] & 1) || ddprt_tensor_axis(&axis, &dense, slot) != DDPRT_OK || axis.length == 1)
            continue;
        if (transform == DDPRT_HADAMARD)
            op.kernels->tiling->hadamard(values, axis, op.stream);
        else
            op.kernels->tiling->dct(values, axis, transform == DDPRT_IDCT, op.stream);
        op.status = ddprt_device_check(op.device);
    }
    return ddprt_operation_end(&op);
}
