/* The kernels that take a decision on the device, where the CPU's caller takes it before the call. */
#pragma once

#include "kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DDPRT_MOST_COPIES = 64 };

typedef struct {
    int count;
    struct {
        char *dst;
        const char *src;
        size_t nbytes;
    } at[DDPRT_MOST_COPIES];
} ddprt_copies;

typedef struct {
    /* The plain kernels, which do nothing if `skip` points to a value other than 0. */
    void (*sgd)(float *weights, float *velocity, const float *gradients, ddprt_sgd settings, const int32_t *skip,
                size_t count, ddprt_stream *stream);
    void (*adam)(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by,
                 const int32_t *skip, size_t count, ddprt_stream *stream);
    void (*copy_if)(const ddprt_copies *copies, const int32_t *flag, ddprt_stream *stream);
    /* Sets `total` to the joint norm of `norms`. If that is over `most`, it multiplies x by most / total,
     * unless it is to `skip`. */
    void (*clip)(float *x, double *total, const double *norms, size_t norm_count, double most, const int32_t *skip,
                 size_t count, ddprt_stream *stream);
} ddprt_guarded_kernels;

extern const ddprt_guarded_kernels ddprt_cuda_guarded;

#ifdef __cplusplus
}
#endif
