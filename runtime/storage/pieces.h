/* Moving a tensor of any layout and device through a bounded amount of host memory. */
#pragma once

#include "internal/storage.h"
#include "tensor/tensor.h"

typedef struct {
    void *host; /* its elements, dense */
    size_t nbytes;
    const ddprt_shape *shape;
    int64_t offsets[DDPRT_MAX_DIMS]; /* in the tensor */
} ddprt_piece;

typedef ddprt_status ddprt_piece_fn(void *context, const ddprt_piece *piece);

/* Visits the tensor's pieces in row-major order. With `filling` they go to the tensor after the visit; otherwise they
 * come from it before. A contiguous tensor on the host is one piece, its own memory. */
ddprt_status ddprt_tensor_each_piece(const ddprt_tensor *tensor, bool filling, ddprt_piece_fn *visit, void *context);
