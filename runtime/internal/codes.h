/* For the bindings: codes of a few bits, and random rounding. kernels/codes.h defines them. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* NULL past the last format. */
const char *ddprt_format_name(int format);
/* A u8 code for each float. `key` and `draw` are for random rounding, as in ddprt_tensor_random. */
ddprt_status ddprt_tensor_encode(ddprt_tensor **codes, const ddprt_tensor *x, int format, bool is_random, uint64_t key,
                                 uint64_t draw);
ddprt_status ddprt_tensor_decode(ddprt_tensor **x, const ddprt_tensor *codes, int format);
ddprt_status ddprt_tensor_round_at_random(ddprt_tensor *x, uint64_t key, uint64_t draw);

/* Block-scaled codes, as kernels/scaled.h defines them. `format` is that of the codes: E4M3, E2M1, INT8 or INT4. The
 * payload is u8, with a row for each of `records` blocks; any past the buffer's end hold zeros. */
ddprt_status ddprt_scaled_encode(ddprt_tensor **payload, ddprt_tensor *residual, ddprt_tensor *buffer, int format,
                                 size_t block, size_t records);
/* `payloads` is one, or a stack of them, whose mean fills the buffer. */
ddprt_status ddprt_scaled_decode(ddprt_tensor *buffer, const ddprt_tensor *payloads, int format, size_t block);

#pragma GCC visibility pop
