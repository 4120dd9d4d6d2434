// Batch norm, with the sum and the ReLU that follow it. For sums, a thread takes one channel of one run of rows, so
// neighbouring threads read neighbouring values.
#include "../block.cuh"
#include "entries.cuh"

namespace ddprt::vision {
namespace {

constexpr int WIDEST_BLOCK = 512;

__global__ void measure_runs(float *partials, const float *x, ddprt_rows of) {
    for (size_t task = thread_index(); task < ddprt_runs(of) * of.channels; task += thread_count()) {
        size_t run = task / of.channels, channel = task % of.channels, rows = ddprt_run_length(of, run);
        const float *column = x + run * DDPRT_RUN_ROWS * of.channels + channel;
        float first = column[0], sum = 0, squares = 0;
        for (size_t row = 1; row < rows; row++)
            sum += column[row * of.channels] - first;
        float mean = first + sum / (float)rows;
        for (size_t row = 0; row < rows; row++)
            squares += (column[row * of.channels] - mean) * (column[row * of.channels] - mean);
        partials[2 * run * of.channels + channel] = mean;
        partials[(2 * run + 1) * of.channels + channel] = squares;
    }
}

// Each channel gets a warp, because a batch of images has a thousand runs or more.
__global__ void join_runs(float *norm, const float *partials, ddprt_rows of) {
    for (size_t channel = thread_index() / WARP; channel < of.channels; channel += thread_count() / WARP) {
        double mean = warp_reduce(ddprt_join_means(partials, of, channel, lane_index(), WARP));
        double variance = warp_reduce(ddprt_join_squares(partials, mean, of, channel, lane_index(), WARP));
        if (lane_index() == 0)
            norm[channel] = (float)mean, norm[of.channels + channel] = (float)variance;
    }
}

// This runs as one block, since no running statistic may change before all the channels are known to be finite.
__global__ void finish_norm(float *norm, bool has_batch, ddprt_running_stats running, ddprt_rows of) {
    int not_finite = 0;
    for (size_t channel = threadIdx.x; has_batch && channel < of.channels; channel += blockDim.x)
        not_finite += !ddprt_are_finite(norm, of, channel);
    bool is_finite = block_reduce(not_finite) == 0;
    for (size_t channel = threadIdx.x; channel < of.channels; channel += blockDim.x)
        ddprt_finish_norm(norm, running, has_batch, is_finite, of, channel);
}

__global__ void normalize_each(float *y, const float *x, const float *norm, const float *addend, bool rectified,
                               ddprt_rows of) {
    for (size_t i = thread_index(); i < of.rows * of.channels; i += thread_count()) {
        float value = norm ? ddprt_normalized(x[i], norm + i % of.channels, of.channels) : x[i];
        value = addend ? value + addend[i] : value;
        y[i] = rectified && value < 0 ? 0 : value;
    }
}

__global__ void relu_backward(float *grad_output, const float *y, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count())
        if (y[i] <= 0)
            grad_output[i] = 0;
}

__global__ void sum_runs(float *partials, const float *grad_output, const float *x, const float *norm, ddprt_rows of) {
    for (size_t task = thread_index(); task < ddprt_runs(of) * of.channels; task += thread_count()) {
        size_t run = task / of.channels, channel = task % of.channels;
        float of_weight = 0, of_bias = 0;
        for (size_t row = 0; row < ddprt_run_length(of, run); row++) {
            size_t i = (run * DDPRT_RUN_ROWS + row) * of.channels + channel;
            of_weight += grad_output[i] * ddprt_standardized(x[i], norm + channel, of.channels);
            of_bias += grad_output[i];
        }
        partials[2 * run * of.channels + channel] = of_weight;
        partials[(2 * run + 1) * of.channels + channel] = of_bias;
    }
}

__global__ void finish_sums(float *sums, const float *partials, ddprt_rows of) {
    for (size_t index = thread_index() / WARP; index < 2 * of.channels; index += thread_count() / WARP) {
        double total = warp_reduce(ddprt_sum_runs(partials, of, index, lane_index(), WARP));
        if (lane_index() == 0)
            sums[index] = (float)total;
    }
}

__global__ void input_gradient_kernel(float *grad_input, const float *grad_output, const float *x, const float *norm,
                                      const float *sums, ddprt_rows of) {
    float share = 1 / (float)of.rows;
    for (size_t i = thread_index(); i < of.rows * of.channels; i += thread_count()) {
        size_t channel = i % of.channels;
        float lost = sums ? ddprt_statistics_term(x[i], norm + channel, sums + channel, share, of.channels) : 0;
        grad_input[i] = (grad_output[i] - lost) * ddprt_norm_gain(norm + channel, of.channels);
    }
}

float *take_partials(ddprt_rows of, ddprt_stream *stream) {
    return scratch_of<float>(2 * ddprt_runs(of) * of.channels, stream);
}

} // namespace

void norm_statistics(float *norm, const float *x, ddprt_running_stats running, ddprt_rows of, ddprt_stream *stream) {
    if (x) {
        float *partials = take_partials(of, stream);
        if (!partials)
            return;
        launch(measure_runs, thread_each(ddprt_runs(of) * of.channels, stream), stream, partials, x, of);
        launch(join_runs, thread_each(of.channels * WARP, stream), stream, norm, partials, of);
    }
    launch(finish_norm, {1, whole_warps(of.channels, WIDEST_BLOCK)}, stream, norm, x != nullptr, running, of);
}

void normalize(float *y, const float *x, const float *norm, const float *addend, bool rectified, ddprt_rows of,
               ddprt_stream *stream) {
    launch(normalize_each, thread_each(of.rows * of.channels, stream), stream, y, x, norm, addend, rectified, of);
}

void normalize_backward(float *grad_output, float *sums, const float *y, const float *x, const float *norm,
                        ddprt_rows of, ddprt_stream *stream) {
    if (y)
        launch(relu_backward, thread_each(of.rows * of.channels, stream), stream, grad_output, y,
               of.rows * of.channels);
    float *partials = norm ? take_partials(of, stream) : nullptr;
    if (!partials)
        return;
    launch(sum_runs, thread_each(ddprt_runs(of) * of.channels, stream), stream, partials, grad_output, x, norm, of);
    launch(finish_sums, thread_each(2 * of.channels * WARP, stream), stream, sums, partials, of);
}

void norm_gradient(float *grad_input, const float *grad_output, const float *x, const float *norm, const float *sums,
                   ddprt_rows of, ddprt_stream *stream) {
    launch(input_gradient_kernel, thread_each(of.rows * of.channels, stream), stream, grad_input, grad_output, x, norm,
           sums, of);
}

} // namespace ddprt::vision
