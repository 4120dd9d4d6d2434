/* What the optimizers do to one weight. The CPU and CUDA kernels share these definitions. */
#pragma once

#include "element.h"

/* Returns what to subtract from the weight, in units of the learning rate. */
DDPRT_INLINE float ddprt_sgd_direction(float *velocity, float weight, float gradient, ddprt_sgd settings) {
    gradient += settings.weight_decay * weight;
    if (!velocity)
        return gradient;
    float next = settings.momentum * *velocity + gradient;
    /* A dead unit's velocity would decay into subnormal numbers and stay there, and they are slow on many CPUs. */
    next = fabsf(next) < FLT_MIN ? 0 : next;
    *velocity = next;
    return settings.nesterov ? gradient + settings.momentum * next : next;
}

/* Returns the new weight. Subnormal moments are flushed to zero, as SGD's velocity is. */
DDPRT_INLINE float ddprt_adam_weight(float *mean, float *square, float weight, float gradient, ddprt_adam_factors by) {
    gradient += by.penalty * weight;
    float m = *mean + by.mean_rate * (gradient - *mean);
    float v = by.beta2 * *square + by.square_rate * gradient * gradient;
    *mean = m = fabsf(m) < FLT_MIN ? 0 : m;
    *square = v = v < FLT_MIN ? 0 : v;
    return by.shrink * weight - by.step_size * (m / (sqrtf(v) * by.root_correction + by.eps));
}
