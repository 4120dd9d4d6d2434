// Layer norm and RMS norm, by the formulas of cpu/sequence/layer_norm.c.
#include "entries.cuh"
#include "rows.cuh"

namespace ddprt::sequence {
namespace {

constexpr size_t FEWEST_ROWS = 32, MOST_SEGMENTS = 256;

__global__ void layer_norm_kernel(float *y, ddprt_moments *moments, const float *all, const float *weight,
                                  const float *bias, float eps, bool centered, size_t rows, size_t width) {
    for_each_row(rows, [&](size_t row) {
        const float *x = all + row * width;
        float mean = centered ? x[0] + row_sum(width, [&](size_t i) { return x[i] - x[0]; }) / (float)width : 0;
        float squares = row_sum(width, [&](size_t i) { return (x[i] - mean) * (x[i] - mean); });
        float scale = 1 / sqrtf(squares / (float)width + eps);
        if (lane_index() == 0)
            moments[row] = {mean, scale};
        for (size_t i = lane_index(); i < width; i += WARP)
            y[row * width + i] = (x[i] - mean) * scale * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
    });
}

__global__ void layer_norm_backward_kernel(float *grad_input, const float *grad_output, ddprt_layer_norm_input of,
                                           const float *weight, bool centered, bool accumulate) {
    for_each_row(of.rows, [&](size_t row) {
        size_t first = row * of.width;
        ddprt_moments moments = of.moments[row];
        auto weighted = [&](size_t i) { return grad_output[first + i] * (weight ? weight[i] : 1); };
        auto normed = [&](size_t i) { return (of.x[first + i] - moments.mean) * moments.scale; };
        float shift = centered ? row_sum(of.width, weighted) / (float)of.width : 0;
        float coefficient = row_sum(of.width, [&](size_t i) { return weighted(i) * normed(i); }) / (float)of.width;
        for (size_t i = lane_index(); i < of.width; i += WARP)
            grad_input[first + i] = (accumulate ? grad_input[first + i] : 0) +
                                    moments.scale * (weighted(i) - shift - coefficient * normed(i));
    });
}

// Each thread sums one column of one segment of the rows.
__global__ void weight_partials_kernel(float *partials, const float *grad_output, ddprt_layer_norm_input of,
                                       Segments segments) {
    for (size_t task = thread_index(); task < segments.count * of.width; task += thread_count()) {
        size_t top = task / of.width * segments.length, i = top * of.width + task % of.width;
        float sum = 0;
#pragma unroll 4
        for (size_t row = top; row < lesser(top + segments.length, of.rows); row++, i += of.width)
            sum += grad_output[i] * (of.x[i] - of.moments[row].mean) * of.moments[row].scale;
        partials[task] = sum;
    }
}

__global__ void weight_total_kernel(float *grad_weight, const float *partials, size_t segments, size_t width,
                                    bool accumulate) {
    for (size_t column = thread_index(); column < width; column += thread_count()) {
        double total = accumulate ? grad_weight[column] : 0;
        for (size_t segment = 0; segment < segments; segment++)
            total += partials[segment * width + column];
        grad_weight[column] = (float)total;
    }
}

} // namespace

void layer_norm(float *y, ddprt_moments *moments, const float *x, const float *weight, const float *bias, float eps,
                bool centered, size_t rows, size_t width, ddprt_stream *stream) {
    launch(layer_norm_kernel, warp_each(rows, stream), stream, y, moments, x, weight, bias, eps, centered, rows, width);
}

void layer_norm_backward(float *grad_input, const float *grad_output, ddprt_layer_norm_input of, const float *weight,
                         bool centered, bool accumulate, ddprt_stream *stream) {
    launch(layer_norm_backward_kernel, warp_each(of.rows, stream), stream, grad_input, grad_output, of, weight,
           centered, accumulate);
}

void layer_norm_weight_gradient(float *grad_weight, const float *grad_output, ddprt_layer_norm_input of,
                                bool accumulate, ddprt_stream *stream) {
    Segments segments = segments_of(greater<size_t>(of.rows, 1), FEWEST_ROWS, MOST_SEGMENTS);
    float *partials = scratch_of<float>(segments.count * of.width, stream);
    if (!partials)
        return;
    launch(weight_partials_kernel, thread_each(segments.count * of.width, stream), stream, partials, grad_output, of,
           segments);
    launch(weight_total_kernel, thread_each(of.width, stream), stream, grad_weight, partials, segments.count, of.width,
           accumulate);
}

} // namespace ddprt::sequence
