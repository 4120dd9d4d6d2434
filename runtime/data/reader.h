/* Reading a file from its start, gzipped or not. */
#pragma once

#include "internal/data.h"

bool ddprt_reader_is_gzipped(const ddprt_reader *reader);
/* Reads past `most` bytes, or to the end. */
ddprt_status ddprt_reader_skip(uint64_t *skipped, ddprt_reader *reader, uint64_t most);
