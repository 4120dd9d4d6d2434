/* Reading a file from its start, gzipped or not, or mapping it. */
#pragma once

#include <sys/stat.h>

#include "internal/data.h"
#include "tensor/tensor.h"

bool ddprt_reader_is_gzipped(const ddprt_reader *reader);
/* Reads past `most` bytes, or to the end. */
ddprt_status ddprt_reader_skip(uint64_t *skipped, ddprt_reader *reader, uint64_t most);
/* A tensor over `nbytes` of a file. `*array` is NULL if the file is gzipped or cannot be mapped, and is to be read. */
ddprt_status ddprt_map_array(ddprt_tensor **array, const char *path, uint64_t offset, size_t nbytes, ddprt_dtype dtype,
                             const ddprt_shape *shape);
/* Whether a file has the size and the time that it had when it was mapped, and the failure for one that has not. */
bool ddprt_file_is_unchanged(const struct stat *then, const struct stat *now);
ddprt_status ddprt_fail_as_changed(const char *path);
