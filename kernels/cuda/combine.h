/* The kernels of collectives, which only the CUDA module calls. */
#pragma once

#include "kernels.h"
#include "span.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One array of `count` values from each rank: this rank's at `own`, and rank r's at inbox + r * stride_nbytes. */
typedef struct {
    const void *own;
    const char *inbox;
    size_t stride_nbytes, count;
    int rank, size;
    ddprt_dtype dtype;
    double divisor; /* of a mean */
} ddprt_contributions;

/* Reduces in rank order, in f64 or i64, and rounds once, as the CPU does. `result` may be `own`. */
void ddprt_cuda_combine(void *result, ddprt_contributions from, ddprt_reduction op, ddprt_stream *stream);
void ddprt_cuda_divide(float *x, float divisor, size_t count, ddprt_stream *stream);
/* The kernel check_finite, which in the same pass divides what it has scaled. */
void ddprt_cuda_check_and_divide(float *x, int32_t *flag, float scale, float divisor, size_t count,
                                 ddprt_stream *stream);
/* Copies each of `from`, at any alignment, to its entry in `to`. The lists are in host memory. */
void ddprt_cuda_copy_spans(const ddprt_span *to, const ddprt_span *from, int count, ddprt_stream *stream);
/* Sets the flag to 1 if `*condition` is not 0. It never writes a 0, so a non-finite check on another stream may raise
 * the flag at the same time. */
void ddprt_cuda_raise_if(int32_t *flag, const int32_t *condition, ddprt_stream *stream);

/* For f16, the scale is ddprt_f16_scale of `*largest`, which is on the device, and `terms`. */
typedef struct {
    ddprt_dtype dtype;
    const int32_t *largest;
    int terms;
} ddprt_narrowing;

/* Raises `*largest` to the largest ddprt_finite_magnitude in x. */
void ddprt_cuda_raise_to_largest(int32_t *largest, const float *x, size_t count, ddprt_stream *stream);
void ddprt_cuda_to_halves(uint16_t *halves, const float *x, ddprt_narrowing how, size_t count, ddprt_stream *stream);
void ddprt_cuda_from_halves(float *x, const uint16_t *halves, ddprt_narrowing how, size_t count, ddprt_stream *stream);

#ifdef __cplusplus
}
#endif
