/* The definition of a convolution and its gradients. */
#include "entries.h"

typedef enum { MAKES_Y, MAKES_X, MAKES_FILTERS } target;

/* Each term of a convolution involves a value of y, one of x and one of the filters. `makes` names the array that is
 * summed into, and a and b are the other two, in that order. This adds the terms of one pixel of y and one tap. */
DDPRT_INLINE void add_terms(float *sums, const float *a, const float *b, target makes, size_t y_pixel, size_t x_pixel,
                            size_t tap, const ddprt_conv_geometry *geometry) {
    for (size_t output = 0; output < geometry->outputs; output++)
        for (size_t channel = 0; channel < geometry->channels; channel++) {
            size_t in_y = y_pixel * geometry->outputs + output, in_x = x_pixel * geometry->channels + channel;
            size_t in_filters = (output * geometry->channels + channel) * ddprt_taps(geometry) + tap;
            if (makes == MAKES_Y)
                sums[in_y] += a[in_x] * b[in_filters];
            else if (makes == MAKES_X)
                sums[in_x] += a[in_y] * b[in_filters];
            else
                sums[in_filters] += a[in_y] * b[in_x];
        }
}

DDPRT_INLINE void add_all_terms(float *sums, const float *a, const float *b, target makes,
                                const ddprt_conv_geometry *geometry) {
    ddprt_conv_dim down = geometry->height, across = geometry->width;
    for (size_t pixel = 0; pixel < geometry->samples * ddprt_output_pixels(geometry); pixel++) {
        size_t sample = pixel / ddprt_output_pixels(geometry);
        int top = (int)(pixel / across.outputs % down.outputs) * down.stride - down.padding;
        int left = (int)(pixel % across.outputs) * across.stride - across.padding;
        for (int tap = 0; tap < down.kernel * across.kernel; tap++) {
            int row = top + tap / across.kernel, column = left + tap % across.kernel;
            if (row >= 0 && row < down.size && column >= 0 && column < across.size)
                add_terms(sums, a, b, makes, pixel, (sample * down.size + row) * across.size + column, tap, geometry);
        }
    }
}

void ON_PATH(convolve)(float *y, const float *x, const float *filters, const float *bias,
                       const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    for (size_t i = 0; i < geometry->samples * ddprt_output_pixels(geometry) * geometry->outputs; i++)
        y[i] = bias ? bias[i % geometry->outputs] : 0;
    add_all_terms(y, x, filters, MAKES_Y, geometry);
}

void ON_PATH(convolve_input_gradient)(float *grad_input, const float *grad_output, const float *filters,
                                      const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    memset(grad_input, 0, geometry->samples * ddprt_input_pixels(geometry) * geometry->channels * sizeof(float));
    add_all_terms(grad_input, grad_output, filters, MAKES_X, geometry);
}

void ON_PATH(convolve_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                       const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    memset(grad_filters, 0, geometry->outputs * geometry->channels * ddprt_taps(geometry) * sizeof(float));
    add_all_terms(grad_filters, grad_output, x, MAKES_FILTERS, geometry);
}
