/* Layer norm, and RMS norm, which is the same but not centered. A row stays in cache, so it is read once for each
 * moment: the one-pass formula loses digits. */
#include "../vector.h"
#include "entries.h"

enum { STRIP = 64, ROWS_IN_F32 = 32 };

/* Sets `total` to the sum of `term`, an expression of i, with a partial sum for each lane. */
#define SUM(total, count, term)                                                                                        \
    do {                                                                                                               \
        (total) = 0;                                                                                                   \
        PRAGMA(omp simd reduction(+ : total) simdlen(LANES))                                                           \
        for (size_t i = 0; i < (count); i++)                                                                           \
            (total) += (term);                                                                                         \
    } while (0)

static float mean_of(const float *x, size_t width) {
    float sum;
    SUM(sum, width, x[i] - x[0]); /* a large offset would swamp the sum */
    return x[0] + sum / (float)width;
}

static ddprt_moments moments_of(const float *x, size_t width, float eps, bool centered) {
    float mean = centered ? mean_of(x, width) : 0, squares;
    SUM(squares, width, (x[i] - mean) * (x[i] - mean));
    return (ddprt_moments){mean, 1 / sqrtf(squares / (float)width + eps)};
}

static void normalize_row(float *restrict y, const float *x, ddprt_moments moments, const float *weight,
                          const float *bias, size_t width) {
    for (size_t i = 0; i < width; i++)
        y[i] = (x[i] - moments.mean) * moments.scale * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
}

void ON_PATH(layer_norm)(float *y, ddprt_moments *moments, const float *x, const float *weight, const float *bias,
                         float eps, bool centered, size_t rows, size_t width, ddprt_stream *stream) {
    THREADED(rows * width)
    for (size_t row = 0; row < rows; row++) {
        moments[row] = moments_of(x + row * width, width, eps, centered);
        normalize_row(y + row * width, x + row * width, moments[row], weight, bias, width);
    }
}

/* With n the normalised row and g its gradient, x's is scale (g - mean(g) - n mean(g n)). The term mean(g) comes
 * from centering. */
DDPRT_INLINE void backward_row(float *restrict grad_input, const float *grad_output, const float *x,
                               ddprt_moments moments, const float *weight, bool centered, bool accumulate,
                               size_t width) {
    float sum = 0, along;
    if (centered)
        SUM(sum, width, grad_output[i] * (weight ? weight[i] : 1));
    SUM(along, width, grad_output[i] * (weight ? weight[i] : 1) * (x[i] - moments.mean));
    float shift = sum / (float)width, coefficient = along * moments.scale * moments.scale / (float)width;
    for (size_t i = 0; i < width; i++)
        grad_input[i] =
            (accumulate ? grad_input[i] : 0) +
            moments.scale * (grad_output[i] * (weight ? weight[i] : 1) - shift - coefficient * (x[i] - moments.mean));
}

void ON_PATH(layer_norm_backward)(float *grad_input, const float *grad_output, ddprt_layer_norm_input of,
                                  const float *weight, bool centered, bool accumulate, ddprt_stream *stream) {
    THREADED(of.rows * of.width)
    for (size_t row = 0; row < of.rows; row++) {
        size_t first = row * of.width;
        if (weight)
            backward_row(grad_input + first, grad_output + first, of.x + first, of.moments[row], weight, centered,
                         accumulate, of.width);
        else
            backward_row(grad_input + first, grad_output + first, of.x + first, of.moments[row], NULL, centered,
                         accumulate, of.width);
    }
}

static void sum_strip(float *grad_weight, const float *grad_output, ddprt_layer_norm_input of, size_t left,
                      bool accumulate) {
    size_t columns = least(STRIP, of.width - left);
    double totals[STRIP] = {0};
    for (size_t top = 0; top < of.rows; top += ROWS_IN_F32) {
        float sums[STRIP] = {0};
        for (size_t row = top; row < least(top + ROWS_IN_F32, of.rows); row++) {
            const float *x = of.x + row * of.width + left, *grads = grad_output + row * of.width + left;
            for (size_t i = 0; i < columns; i++)
                sums[i] += grads[i] * (x[i] - of.moments[row].mean) * of.moments[row].scale;
        }
        for (size_t i = 0; i < STRIP; i++)
            totals[i] += sums[i];
    }
    for (size_t i = 0; i < columns; i++)
        grad_weight[left + i] = (float)(totals[i] + (accumulate ? grad_weight[left + i] : 0));
}

void ON_PATH(layer_norm_weight_gradient)(float *grad_weight, const float *grad_output, ddprt_layer_norm_input of,
                                         bool accumulate, ddprt_stream *stream) {
    THREADED(of.rows * of.width)
    for (size_t left = 0; left < of.width; left += STRIP)
        sum_strip(grad_weight, grad_output, of, left, accumulate);
}
