/* The division that ends a mean on a GPU may wait for the first use of the result. For a bucket that is its check for
 * inf and NaN, which then makes it in the same pass. */
#pragma once

#include "tensor/tensor.h"

ddprt_status ddprt_defer_division(const ddprt_tensor *buffer, float divisor);
/* The divisor that waits for exactly `buffer`, which the caller owes from now on. It is 1 if none does. */
float ddprt_take_deferred_division(const ddprt_tensor *buffer);
