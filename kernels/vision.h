/* The kernels for convolution, pooling and batch norm, under the rules of kernels.h.
 * runtime/internal/vision.h says what each computes. */
#pragma once

#include "element.h"

/* The sizes of a convolution or a pooling along the height, or along the width. */
typedef struct {
    int size, outputs, kernel, stride, padding;
} ddprt_conv_dim;

/* An image, or one filter, has fewer than 2^31 values. In pooling `outputs` equals `channels`. */
typedef struct {
    size_t samples, channels, outputs;
    ddprt_conv_dim height, width;
} ddprt_conv_geometry;

/* An array seen as [rows][channels]. */
typedef struct {
    size_t rows, channels;
} ddprt_rows;

typedef struct {
    float *mean, *variance;
    int64_t *batches;
    double epsilon, momentum;
} ddprt_running_stats;

typedef struct ddprt_vision_kernels {
    void (*convolve)(float *y, const float *x, const float *filters, const float *bias,
                     const ddprt_conv_geometry *geometry, ddprt_stream *stream);
    void (*convolve_input_gradient)(float *grad_input, const float *grad_output, const float *filters,
                                    const ddprt_conv_geometry *geometry, ddprt_stream *stream);
    void (*convolve_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                     const ddprt_conv_geometry *geometry, ddprt_stream *stream);
    void (*max_pool)(float *y, int32_t *indices, const float *x, bool rectified, const ddprt_conv_geometry *geometry,
                     ddprt_stream *stream);
    void (*average_pool)(float *y, const float *x, const ddprt_conv_geometry *geometry, ddprt_stream *stream);
    /* `indices` is NULL for average pooling. */
    void (*pool_gradient)(float *grad_input, const float *grad_output, const int32_t *indices,
                          const ddprt_conv_geometry *geometry, ddprt_stream *stream);
    /* Fills the first two rows of `norm`. Without x, `running` is only read. */
    void (*norm_statistics)(float *norm, const float *x, ddprt_running_stats running, ddprt_rows of,
                            ddprt_stream *stream);
    void (*normalize)(float *y, const float *x, const float *norm, const float *addend, bool rectified, ddprt_rows of,
                      ddprt_stream *stream);
    void (*normalize_backward)(float *grad_output, float *sums, const float *y, const float *x, const float *norm,
                               ddprt_rows of, ddprt_stream *stream);
    void (*norm_gradient)(float *grad_input, const float *grad_output, const float *x, const float *norm,
                          const float *sums, ddprt_rows of, ddprt_stream *stream);
} ddprt_vision_kernels;

#define DDPRT_FOR_EACH_VISION_KERNEL(X)                                                                                \
    X(convolve)                                                                                                        \
    X(convolve_input_gradient)                                                                                         \
    X(convolve_filter_gradient)                                                                                        \
    X(max_pool) X(average_pool) X(pool_gradient) X(norm_statistics) X(normalize) X(normalize_backward) X(norm_gradient)

DDPRT_INLINE size_t ddprt_input_pixels(const ddprt_conv_geometry *geometry) {
    return (size_t)geometry->height.size * geometry->width.size;
}

DDPRT_INLINE size_t ddprt_output_pixels(const ddprt_conv_geometry *geometry) {
    return (size_t)geometry->height.outputs * geometry->width.outputs;
}

DDPRT_INLINE size_t ddprt_taps(const ddprt_conv_geometry *geometry) {
    return (size_t)geometry->height.kernel * geometry->width.kernel;
}

typedef struct {
    int first, end;
} ddprt_range;

/* The rows or columns of the image that an output's window covers, without the padding. */
DDPRT_INLINE ddprt_range ddprt_covered(ddprt_conv_dim dim, int output) {
    int first = output * dim.stride - dim.padding, end = first + dim.kernel;
    if (dim.kernel == 0) {
        first = (int)((int64_t)output * dim.size / dim.outputs);
        end = (int)(((int64_t)(output + 1) * dim.size + dim.outputs - 1) / dim.outputs);
    }
    ddprt_range range = {first > 0 ? first : 0, end < dim.size ? end : dim.size};
    return range;
}

/* The weight of each value of a window in its average. */
DDPRT_INLINE float ddprt_average_share(const ddprt_conv_geometry *geometry, ddprt_range rows, ddprt_range columns) {
    size_t taps = ddprt_taps(geometry);
    return 1 / (float)(taps ? taps : (size_t)(rows.end - rows.first) * (columns.end - columns.first));
}

DDPRT_INLINE bool ddprt_is_new_max(float candidate, float best) {
    return (candidate > best) | (candidate != candidate);
}

/* Sums over rows are f32 within a run of this many, and f64 over the runs. A run's partial sums are [2][channels]. */
enum { DDPRT_RUN_ROWS = 128 };

DDPRT_INLINE size_t ddprt_runs(ddprt_rows of) {
    return (of.rows + DDPRT_RUN_ROWS - 1) / DDPRT_RUN_ROWS;
}

DDPRT_INLINE size_t ddprt_run_length(ddprt_rows of, size_t run) {
    size_t left = of.rows - run * DDPRT_RUN_ROWS;
    return left < DDPRT_RUN_ROWS ? left : (size_t)DDPRT_RUN_ROWS;
}

/* The next two sum over the runs from `first` on, `step` apart, so that threads can share a channel. */

/* These runs' part of a channel's mean. */
DDPRT_INLINE double ddprt_join_means(const float *partials, ddprt_rows of, size_t channel, size_t first, size_t step) {
    double total = 0;
    for (size_t run = first; run < ddprt_runs(of); run += step)
        total += (double)ddprt_run_length(of, run) * partials[2 * run * of.channels + channel];
    return total / (double)of.rows;
}

/* Their part of the variance, from each run's mean and its sum of squares about that. Unlike the mean of the squares
 * less the square of the mean, this stays accurate far from 0. */
DDPRT_INLINE double ddprt_join_squares(const float *partials, double mean, ddprt_rows of, size_t channel, size_t first,
                                       size_t step) {
    double squares = 0;
    for (size_t run = first; run < ddprt_runs(of); run += step) {
        double apart = partials[2 * run * of.channels + channel] - mean;
        squares += partials[(2 * run + 1) * of.channels + channel] + (double)ddprt_run_length(of, run) * apart * apart;
    }
    return squares / (double)of.rows;
}

DDPRT_INLINE double ddprt_unbiased(double variance, ddprt_rows of) {
    return variance * (double)of.rows / (double)(of.rows - 1);
}

/* Whether a batch's mean and variance, in the first two rows of `norm`, are finite. */
DDPRT_INLINE bool ddprt_are_finite(const float *norm, ddprt_rows of, size_t channel) {
    return fabsf(norm[channel]) <= FLT_MAX && ddprt_unbiased(norm[of.channels + channel], of) <= FLT_MAX;
}

/* Turns the batch's variance, or without a batch the running one, into an inverse deviation. */
DDPRT_INLINE void ddprt_finish_norm(float *norm, ddprt_running_stats running, bool has_batch, bool is_finite,
                                    ddprt_rows of, size_t channel) {
    if (!has_batch)
        norm[channel] = running.mean[channel];
    double variance = has_batch ? norm[of.channels + channel] : running.variance[channel];
    norm[of.channels + channel] = (float)(1 / sqrt(variance + running.epsilon));
    if (!has_batch || !is_finite)
        return;
    double unbiased = ddprt_unbiased(variance, of), kept = 1 - running.momentum;
    running.mean[channel] = (float)(kept * running.mean[channel] + running.momentum * norm[channel]);
    running.variance[channel] = (float)(kept * running.variance[channel] + running.momentum * unbiased);
    if (channel == 0)
        ++*running.batches;
}

/* `index` counts through [2][channels]. `first` and `step` are as above. */
DDPRT_INLINE double ddprt_sum_runs(const float *partials, ddprt_rows of, size_t index, size_t first, size_t step) {
    double total = 0;
    for (size_t run = first; run < ddprt_runs(of); run += step)
        total += partials[2 * run * of.channels + index];
    return total;
}

/* Below, `norm` and `sums` point at the channel's entry in their first row. */

DDPRT_INLINE float ddprt_standardized(float x, const float *norm, size_t channels) {
    return (x - norm[DDPRT_NORM_MEAN]) * norm[DDPRT_NORM_INVERSE_DEVIATION * channels];
}

DDPRT_INLINE float ddprt_normalized(float x, const float *norm, size_t channels) {
    return ddprt_standardized(x, norm, channels) * norm[DDPRT_NORM_WEIGHT * channels] +
           norm[DDPRT_NORM_BIAS * channels];
}

/* The term that x's gradient loses because the batch's statistics depend on x. `share` is 1 / rows. */
DDPRT_INLINE float ddprt_statistics_term(float x, const float *norm, const float *sums, float share, size_t channels) {
    return (ddprt_standardized(x, norm, channels) * sums[0] + sums[channels]) * share;
}

DDPRT_INLINE float ddprt_norm_gain(const float *norm, size_t channels) {
    return norm[DDPRT_NORM_INVERSE_DEVIATION * channels] * norm[DDPRT_NORM_WEIGHT * channels];
}
