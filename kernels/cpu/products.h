/* What the vector paths' matrix products share. */
#pragma once

#include "path.h"

DDPRT_INLINE ddprt_product ddprt_one_product(ddprt_product batch, size_t index) {
    batch.c += index * batch.m * batch.n;
    batch.a += batch.a_shared ? 0 : index * batch.m * batch.k;
    batch.b += batch.b_shared ? 0 : index * batch.k * batch.n;
    return batch;
}

/* Computes a whole batch that is to be reproducible. */
void ON_PATH(multiply_by_tiles)(const ddprt_product *product, ddprt_stream *stream);
