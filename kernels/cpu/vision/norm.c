/* Batch norm, with the sum and the ReLU that follow it. The innermost loops run along the channels. */
#include "entries.h"

#define ALONG(channels) PRAGMA(omp simd) for (size_t i = 0; i < (channels); i++)

static float *take_partials(ddprt_rows of, ddprt_stream *stream) {
    return stream->scratch(stream, 2 * ddprt_runs(of) * of.channels * sizeof(float));
}

/* The second pass finds the run in cache. Summing from the first row keeps the mean accurate far from 0. */
static void measure_run(float *restrict means, float *restrict squares, const float *restrict x, size_t rows,
                        size_t channels) {
    ALONG(channels) means[i] = squares[i] = 0;
    for (size_t row = 1; row < rows; row++)
        ALONG(channels) means[i] += x[row * channels + i] - x[i];
    ALONG(channels) means[i] = x[i] + means[i] / (float)rows;
    for (size_t row = 0; row < rows; row++)
        ALONG(channels) squares[i] += (x[row * channels + i] - means[i]) * (x[row * channels + i] - means[i]);
}

void ON_PATH(norm_statistics)(float *norm, const float *x, ddprt_running_stats running, ddprt_rows of,
                              ddprt_stream *stream) {
    bool is_finite = true;
    if (x) {
        float *partials = take_partials(of, stream);
        if (!partials)
            return;
        THREADED(of.rows * of.channels)
        for (size_t run = 0; run < ddprt_runs(of); run++)
            measure_run(partials + 2 * run * of.channels, partials + (2 * run + 1) * of.channels,
                        x + run * DDPRT_RUN_ROWS * of.channels, ddprt_run_length(of, run), of.channels);
        for (size_t channel = 0; channel < of.channels; channel++) {
            double mean = ddprt_join_means(partials, of, channel, 0, 1);
            norm[channel] = (float)mean;
            norm[of.channels + channel] = (float)ddprt_join_squares(partials, mean, of, channel, 0, 1);
            is_finite &= ddprt_are_finite(norm, of, channel);
        }
    }
    for (size_t channel = 0; channel < of.channels; channel++)
        ddprt_finish_norm(norm, running, x != NULL, is_finite, of, channel);
}

DDPRT_INLINE void normalize_row(float *restrict y, const float *restrict x, const float *restrict norm,
                                const float *restrict addend, bool has_norm, bool has_addend, float floor,
                                size_t channels) {
    ALONG(channels) {
        float value = has_norm ? ddprt_normalized(x[i], norm + i, channels) : x[i];
        value = has_addend ? value + addend[i] : value;
        y[i] = value < floor ? floor : value;
    }
}

void ON_PATH(normalize)(float *y, const float *x, const float *norm, const float *addend, bool rectified, ddprt_rows of,
                        ddprt_stream *stream) {
    float floor = rectified ? 0 : -INFINITY;
    THREADED(of.rows * of.channels)
    for (size_t at = 0; at < of.rows * of.channels; at += of.channels)
        if (norm && addend)
            normalize_row(y + at, x + at, norm, addend + at, true, true, floor, of.channels);
        else if (norm)
            normalize_row(y + at, x + at, norm, NULL, true, false, floor, of.channels);
        else if (addend)
            normalize_row(y + at, x + at, NULL, addend + at, false, true, floor, of.channels);
        else
            normalize_row(y + at, x + at, NULL, NULL, false, false, floor, of.channels);
}

DDPRT_INLINE void relu_backward(float *restrict grad_output, const float *restrict y, size_t count) {
    ALONG(count) grad_output[i] = ddprt_float_of(ddprt_bits_of(grad_output[i]) & -(uint32_t) !(y[i] <= 0));
}

static void sum_run(float *restrict sums, float *restrict grad_output, const float *restrict y, const float *restrict x,
                    const float *restrict norm, size_t rows, size_t channels) {
    memset(sums, 0, 2 * channels * sizeof(float));
    for (size_t at = 0; at < rows * channels; at += channels) {
        if (y)
            relu_backward(grad_output + at, y + at, channels);
        ALONG(channels) {
            sums[i] += grad_output[at + i] * ddprt_standardized(x[at + i], norm + i, channels);
            sums[channels + i] += grad_output[at + i];
        }
    }
}

void ON_PATH(normalize_backward)(float *grad_output, float *sums, const float *y, const float *x, const float *norm,
                                 ddprt_rows of, ddprt_stream *stream) {
    float *partials = take_partials(of, stream);
    if (!partials)
        return;
    THREADED(of.rows * of.channels)
    for (size_t run = 0; run < ddprt_runs(of); run++) {
        size_t at = run * DDPRT_RUN_ROWS * of.channels, rows = ddprt_run_length(of, run);
        if (norm)
            sum_run(partials + 2 * run * of.channels, grad_output + at, y ? y + at : NULL, x + at, norm, rows,
                    of.channels);
        else if (y)
            relu_backward(grad_output + at, y + at, rows * of.channels);
    }
    for (size_t index = 0; norm && index < 2 * of.channels; index++)
        sums[index] = (float)ddprt_sum_runs(partials, of, index, 0, 1);
}

void ON_PATH(norm_gradient)(float *grad_input, const float *grad_output, const float *x, const float *norm,
                            const float *sums, ddprt_rows of, ddprt_stream *stream) {
    size_t channels = of.channels;
    float share = 1 / (float)of.rows;
    THREADED(of.rows * channels)
    for (size_t at = 0; at < of.rows * channels; at += channels)
        if (sums) {
            ALONG(channels) {
                float lost = ddprt_statistics_term(x[at + i], norm + i, sums + i, share, channels);
                grad_input[at + i] = (grad_output[at + i] - lost) * ddprt_norm_gain(norm + i, channels);
            }
        } else {
            ALONG(channels) grad_input[at + i] = grad_output[at + i] * ddprt_norm_gain(norm + i, channels);
        }
}
