// Pooling, with a thread for each value of the result.
#include "entries.cuh"

namespace ddprt::vision {
namespace {

// `indices` is NULL for average pooling.
__global__ void pool(float *y, int32_t *indices, const float *x, bool rectified, ddprt_conv_geometry geometry,
                     size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        ImageIndex at = image_index_of(i, geometry.height.outputs, geometry.width.outputs, geometry.channels);
        ddprt_range rows = ddprt_covered(geometry.height, at.row), columns = ddprt_covered(geometry.width, at.column);
        const float *image = x + at.sample * ddprt_input_pixels(&geometry) * geometry.channels + at.channel;
        float sum = 0, best = rectified ? 0 : -INFINITY;
        int32_t argmax = rectified ? -1 : rows.first * geometry.width.size + columns.first;
        for (int row = rows.first; row < rows.end; row++) {
            float of_row = 0; // one sum over a whole large image would drift
            for (int column = columns.first; column < columns.end; column++) {
                int pixel = row * geometry.width.size + column;
                float value = image[pixel * geometry.channels];
                of_row += value;
                if (ddprt_is_new_max(value, best))
                    best = value, argmax = pixel;
            }
            sum += of_row;
        }
        y[i] = indices ? best : sum * ddprt_average_share(&geometry, rows, columns);
        if (indices)
            indices[i] = argmax;
    }
}

__global__ void pool_gradient_kernel(float *grad_input, const float *grad_output, const int32_t *indices,
                                     ddprt_conv_geometry geometry, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        ImageIndex at = image_index_of(i, geometry.height.size, geometry.width.size, geometry.channels);
        ddprt_range rows = covering(geometry.height, at.row), columns = covering(geometry.width, at.column);
        float sum = 0;
        for (int row = rows.first; row < rows.end; row++)
            for (int column = columns.first; column < columns.end; column++) {
                size_t output = ((at.sample * geometry.height.outputs + row) * geometry.width.outputs + column) *
                                    geometry.channels +
                                at.channel;
                if (!indices)
                    sum += grad_output[output] * ddprt_average_share(&geometry, ddprt_covered(geometry.height, row),
                                                                     ddprt_covered(geometry.width, column));
                else if (indices[output] == at.row * geometry.width.size + at.column)
                    sum += grad_output[output];
            }
        grad_input[i] = sum;
    }
}

} // namespace

void max_pool(float *y, int32_t *indices, const float *x, bool rectified, const ddprt_conv_geometry *geometry,
              ddprt_stream *stream) {
    size_t count = geometry->samples * ddprt_output_pixels(geometry) * geometry->channels;
    launch(pool, thread_each(count, stream), stream, y, indices, x, rectified, *geometry, count);
}

void average_pool(float *y, const float *x, const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    max_pool(y, nullptr, x, false, geometry, stream);
}

void pool_gradient(float *grad_input, const float *grad_output, const int32_t *indices,
                   const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    size_t count = geometry->samples * ddprt_input_pixels(geometry) * geometry->channels;
    launch(pool_gradient_kernel, thread_each(count, stream), stream, grad_input, grad_output, indices, *geometry,
           count);
}

} // namespace ddprt::vision
