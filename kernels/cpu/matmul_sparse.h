#ifndef DDPRT_MATMUL_SPARSE_H
#define DDPRT_MATMUL_SPARSE_H

#include "path.h"

/* Makes one product of the batch if enough of `a` is zero for skipping that to pay. Returns whether it did. */
bool ON_PATH(multiply_if_sparse)(const ddprt_product *product, ddprt_stream *stream);

#endif
