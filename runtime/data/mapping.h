#pragma once

#include "tensor/tensor.h"

/* A tensor over `nbytes` of a file. `*array` is NULL if the file is gzipped or cannot be mapped, and is to be read. */
ddprt_status ddprt_map_array(ddprt_tensor **array, const char *path, uint64_t offset, size_t nbytes, ddprt_dtype dtype,
                             const ddprt_shape *shape);
