/* Convolutions of images with too few channels to fill a vector. One image's windows are written out as the rows of a
 * matrix (im2col), which stays in cache, and the vectors run along the outputs. */
#include "../strip.h"
#include "methods.h"

#include <omp.h>

/* The filters' gradient is summed in this many parts, however many threads there are. */
enum { MOST_CHANNELS = 4, MOST_DEPTH = 256, BLOCK_PIXELS = 96, PARTS = 16 };

static size_t depth_of(const ddprt_conv_geometry *geometry) {
    return geometry->channels * ddprt_taps(geometry);
}

bool ON_PATH(thin_suits)(const ddprt_conv_geometry *geometry) {
    return geometry->channels <= MOST_CHANNELS && depth_of(geometry) <= MOST_DEPTH && geometry->outputs % STRIP == 0;
}

/* The index in one filter of value k of a window, which is [tap][channel]. */
static size_t index_in_filter(const ddprt_conv_geometry *geometry, size_t k) {
    return k % geometry->channels * ddprt_taps(geometry) + k / geometry->channels;
}

/* A window's row is copied in whole vectors, so the padded image and the windows each have one spare vector. */
static size_t padded_floats(const ddprt_conv_geometry *geometry) {
    size_t height = geometry->height.size + 2 * geometry->height.padding,
           width = geometry->width.size + 2 * geometry->width.padding;
    return height * width * geometry->channels + LANES;
}

static void pad(float *padded, const float *image, const ddprt_conv_geometry *geometry) {
    size_t line = geometry->width.size * geometry->channels, margin = geometry->width.padding * geometry->channels;
    memset(padded, 0, padded_floats(geometry) * sizeof(float));
    for (size_t row = 0; row < (size_t)geometry->height.size; row++)
        memcpy(padded + (row + geometry->height.padding) * (line + 2 * margin) + margin, image + row * line,
               line * sizeof(float));
}

static void im2col(float *windows, const float *padded, size_t first, size_t count, ddprt_conv_geometry geometry) {
    size_t line = (geometry.width.size + 2 * geometry.width.padding) * geometry.channels;
    size_t width = geometry.width.kernel * geometry.channels;
    size_t row = first / geometry.width.outputs, column = first % geometry.width.outputs;
    for (size_t pixel = 0; pixel < count; pixel++) {
        const float *from =
            padded + row * geometry.height.stride * line + column * geometry.width.stride * geometry.channels;
        for (int down = 0; down < geometry.height.kernel; down++, from += line, windows += width) {
            AT(windows) = AT(from);
            for (size_t i = LANES; i < width; i += LANES)
                AT(windows + i) = AT(from + i);
        }
        if (++column == (size_t)geometry.width.outputs)
            column = 0, row++;
    }
}

/* Scratch starts with `shared` floats, and then each thread has space for a padded image and a block of windows. */
static size_t floats_per_thread(const ddprt_conv_geometry *geometry) {
    return padded_floats(geometry) + BLOCK_PIXELS * depth_of(geometry) + LANES;
}

static float *take_scratch(size_t shared, const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    return stream->scratch(stream, (shared + omp_get_max_threads() * floats_per_thread(geometry)) * sizeof(float));
}

void ON_PATH(thin_convolve)(float *y, const float *x, const float *filters, const float *bias,
                            const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    size_t depth = depth_of(geometry), outputs = geometry->outputs, pixels = ddprt_output_pixels(geometry);
    float *transposed = take_scratch(depth * outputs, geometry, stream);
    if (!transposed)
        return;
    for (size_t i = 0; i < depth * outputs; i++)
        transposed[i] = filters[i % outputs * depth + index_in_filter(geometry, i / outputs)];
    THREADED(geometry->samples * pixels * outputs)
    for (size_t sample = 0; sample < geometry->samples; sample++) {
        float *padded = transposed + depth * outputs + omp_get_thread_num() * floats_per_thread(geometry);
        float *windows = padded + padded_floats(geometry);
        pad(padded, x + sample * ddprt_input_pixels(geometry) * geometry->channels, geometry);
        for (size_t first = 0; first < pixels; first += BLOCK_PIXELS) {
            size_t count = least(BLOCK_PIXELS, pixels - first);
            im2col(windows, padded, first, count, *geometry);
            for (size_t left = 0; left < outputs; left += STRIP)
                multiply_strip((strip_product){.c = y + (sample * pixels + first) * outputs + left,
                                               .c_row = outputs,
                                               .start = bias ? bias + left : NULL,
                                               .a = windows,
                                               .a_row = depth,
                                               .a_step = 1,
                                               .b = transposed + left,
                                               .b_step = outputs,
                                               .rows = count,
                                               .depth = depth});
        }
    }
}

static void add_image(float *sums, float *padded, const float *grad_output, const ddprt_conv_geometry *geometry) {
    size_t depth = depth_of(geometry), outputs = geometry->outputs, pixels = ddprt_output_pixels(geometry);
    float *windows = padded + padded_floats(geometry);
    for (size_t first = 0; first < pixels; first += BLOCK_PIXELS) {
        size_t count = least(BLOCK_PIXELS, pixels - first);
        im2col(windows, padded, first, count, *geometry);
        for (size_t left = 0; left < outputs; left += STRIP)
            multiply_strip((strip_product){.c = sums + left,
                                           .c_row = outputs,
                                           .start = sums + left,
                                           .start_row = outputs,
                                           .a = windows,
                                           .a_row = 1,
                                           .a_step = depth,
                                           .b = grad_output + first * outputs + left,
                                           .b_step = outputs,
                                           .rows = depth,
                                           .depth = count});
    }
}

void ON_PATH(thin_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                   const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    size_t depth = depth_of(geometry), outputs = geometry->outputs, count = depth * outputs;
    float *sums = take_scratch(PARTS * count, geometry, stream);
    if (!sums)
        return;
    memset(sums, 0, PARTS * count * sizeof(float));
    THREADED(geometry->samples * ddprt_output_pixels(geometry) * outputs)
    for (size_t part = 0; part < PARTS; part++)
        for (size_t sample = part * geometry->samples / PARTS; sample < (part + 1) * geometry->samples / PARTS;
             sample++) {
            float *padded = sums + PARTS * count + omp_get_thread_num() * floats_per_thread(geometry);
            pad(padded, x + sample * ddprt_input_pixels(geometry) * geometry->channels, geometry);
            add_image(sums + part * count, padded, grad_output + sample * ddprt_output_pixels(geometry) * outputs,
                      geometry);
        }
    for (size_t part = 1; part < PARTS; part++)
        for (size_t i = 0; i < count; i++)
            sums[i] += sums[part * count + i];
    for (size_t i = 0; i < count; i++)
        grad_filters[i % outputs * depth + index_in_filter(geometry, i / outputs)] = sums[i];
}
