/* A bucket's check for inf and NaN may wait until something uses the bucket or the flag. An operation that reads every
 * value anyway can then take the check over, which saves a pass over memory. At most one check waits at a time. */
#pragma once

#include "tensor/tensor.h"

/* If the check that waits is of exactly `buffer`, on a GPU, this makes it, and divides the buffer in the same pass. */
ddprt_status ddprt_divide_in_deferred_check(bool *is_divided, const ddprt_tensor *buffer, float divisor);
/* The same on the CPU: the caller owes the check from now on, and gets a handle on the flag, which it frees.
 * Otherwise this returns NULL. */
ddprt_tensor *ddprt_take_deferred_check(const ddprt_tensor *buffer);
