/* For the bindings: further operations on matrices, or batches of them. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* ddprt_tensor_matmul with bits that depend on the CPU path, but not on the CPU or the threads. With `symmetric`, c is
 * square, and its upper triangle becomes a mirror of the lower one. */
ddprt_status ddprt_tensor_reproducible_matmul(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b,
                                              double alpha, double beta, bool symmetric);

/* A view of the main diagonal of the last two dimensions, which need not be equal. */
ddprt_status ddprt_tensor_diagonal(ddprt_tensor **view, const ddprt_tensor *x);

#pragma GCC visibility pop
