/* The softmax of one row, for the layer and for the cross-entropy. */
#pragma once

#include "activation.h"

/* y is e^(x - largest) / total. */
typedef struct {
    float largest;
    double total;
} softmax_scale;

static inline softmax_scale softmax_row(float *restrict y, const float *x, size_t width) {
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < width; i++)
        largest = x[i] > largest ? x[i] : largest;
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < width; i++) {
        y[i] = ddprt_exp_of_negative(x[i] - largest);
        total += y[i];
    }
    float scale = (float)(1 / total);
    for (size_t i = 0; i < width; i++)
        y[i] *= scale;
    return (softmax_scale){largest, total};
}
