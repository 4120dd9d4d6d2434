/* The CPU's kernels, on the vector path that was picked at start. */
#pragma once

#include "kernels.h"

typedef struct {
    ddprt_kernels kernels;
    /* dst = op over the sources, in their order, on the calling thread alone. dst may be one of them. */
    void (*combine)(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype, ddprt_reduction op,
                    size_t count);
    /* The same for a sum of floats, which is divided before it is rounded. */
    void (*divide_sum)(void *dst, const void *const *sources, int source_count, ddprt_dtype dtype, double divisor,
                       size_t count);
    /* These also run on the calling thread alone. largest_finite returns the largest ddprt_finite_magnitude, and the
     * conversions multiply by `scale`. */
    bool (*all_finite)(const float *x, size_t count);
    int32_t (*largest_finite)(const float *x, size_t count);
    void (*to_halves)(uint16_t *halves, ddprt_dtype dtype, const float *x, float scale, size_t count);
    void (*from_halves)(float *x, const uint16_t *halves, ddprt_dtype dtype, float scale, size_t count);
} ddprt_cpu_table;

/* Filled by ddprt_cpu_use_path. The MPI module uses these three too. */
__attribute__((visibility("default"))) extern ddprt_cpu_table ddprt_cpu;

/* Paths are numbered from the slowest, as ddprt_cpu_available_path lists them. */
__attribute__((visibility("default"))) void ddprt_cpu_use_path(int index);
__attribute__((visibility("default"))) int ddprt_cpu_path_index(void);

/* Set in an MPI job, where OpenMP's threads are ddprt's own, and not a host program's. */
extern bool ddprt_cpu_owns_threads;

/* Puts `count` distinct values from [0, population), in random order, at the start of `pool`, which holds
 * ddprt_cpu_sample_room values. */
size_t ddprt_cpu_sample_room(size_t count, size_t population);
void ddprt_cpu_sample(int32_t *pool, size_t count, size_t population, uint64_t key, uint64_t draw);
