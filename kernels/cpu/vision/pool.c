/* Pooling. The innermost loops run along the channels, in blocks of a fixed width so that they stay in registers. */
#include "entries.h"

enum { WIDE = 4 * DDPRT_LANES, NARROW = DDPRT_LANES, LINE_FLOATS = 16, AHEAD_FLOATS = 4096 };

/* Runs the statement for blocks of `width` channels from `channel`. */
#define FOR_BLOCKS(channels, ...)                                                                                      \
    for (size_t channel = 0; channel < (channels);) {                                                                  \
        size_t left = (channels)-channel, taken = left >= WIDE ? WIDE : left >= NARROW ? NARROW : 1;                   \
        if (taken == WIDE) {                                                                                           \
            const size_t width = WIDE;                                                                                 \
            __VA_ARGS__;                                                                                               \
        } else if (taken > 1) {                                                                                        \
            const size_t width = NARROW;                                                                               \
            __VA_ARGS__;                                                                                               \
        } else {                                                                                                       \
            const size_t width = 1;                                                                                    \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        channel += taken;                                                                                              \
    }

typedef struct {
    ddprt_range rows, columns;
    int line; /* pixels */
    size_t channels;
} window;

DDPRT_INLINE window window_at(const ddprt_conv_geometry *geometry, int row, int column) {
    return (window){ddprt_covered(geometry->height, row), ddprt_covered(geometry->width, column), geometry->width.size,
                    geometry->channels};
}

/* Runs the statement for each pixel of one sample's result: `output` is where it starts, and `over` its window. */
#define FOR_WINDOWS(geometry, sample, ...)                                                                             \
    for (int down = 0; down < (geometry).height.outputs; down++)                                                       \
        for (int across = 0; across < (geometry).width.outputs; across++) {                                            \
            size_t output = (((sample) * (geometry).height.outputs + down) * (geometry).width.outputs + across) *      \
                            (geometry).channels;                                                                       \
            window over = window_at(&(geometry), down, across);                                                        \
            FOR_BLOCKS((geometry).channels, __VA_ARGS__)                                                               \
        }

#define FOR_PIXELS(over)                                                                                               \
    for (int row = (over).rows.first; row < (over).rows.end; row++)                                                    \
        for (int pixel = row * (over).line + (over).columns.first; pixel < row * (over).line + (over).columns.end;     \
             pixel++)

DDPRT_INLINE void take_largest(float *restrict y, int32_t *restrict indices, const float *restrict image, window over,
                               bool rectified, size_t width) {
    float best[WIDE];
    int32_t argmax[WIDE];
    for (size_t i = 0; i < width; i++) {
        best[i] = rectified ? 0 : -INFINITY;
        argmax[i] = rectified ? -1 : over.rows.first * over.line + over.columns.first;
    }
    FOR_PIXELS(over) {
        const float *values = image + pixel * over.channels;
        for (size_t i = 0; i < width; i += LINE_FLOATS)
            __builtin_prefetch(values + i + AHEAD_FLOATS, 0, 2);
        PRAGMA(omp simd)
        for (size_t i = 0; i < width; i++) {
            int32_t wins = -(int32_t)ddprt_is_new_max(values[i], best[i]); /* a mask, or the compiler would branch */
            argmax[i] = (pixel & wins) | (argmax[i] & ~wins);
            best[i] = ddprt_float_of((ddprt_bits_of(values[i]) & wins) | (ddprt_bits_of(best[i]) & ~wins));
        }
    }
    for (size_t i = 0; i < width; i++)
        y[i] = best[i], indices[i] = argmax[i];
}

void ON_PATH(max_pool)(float *y, int32_t *indices, const float *x, bool rectified, const ddprt_conv_geometry *geometry,
                       ddprt_stream *stream) {
    size_t each = ddprt_input_pixels(geometry) * geometry->channels;
    THREADED(geometry->samples * each)
    for (size_t sample = 0; sample < geometry->samples; sample++) {
        ddprt_conv_geometry of = *geometry;
        FOR_WINDOWS(of, sample,
                    take_largest(y + output + channel, indices + output + channel, x + sample * each + channel, over,
                                 rectified, width))
    }
}

DDPRT_INLINE void take_average(float *restrict y, const float *restrict image, window over,
                               const ddprt_conv_geometry *geometry, size_t width) {
    float sums[WIDE] = {0}, share = ddprt_average_share(geometry, over.rows, over.columns);
    /* It sums row by row, because one sum over a whole large image would drift. */
    for (window line = over; line.rows.first < over.rows.end; line.rows.first++) {
        float of_line[WIDE] = {0};
        line.rows.end = line.rows.first + 1;
        FOR_PIXELS(line) {
            PRAGMA(omp simd)
            for (size_t i = 0; i < width; i++)
                of_line[i] += image[pixel * over.channels + i];
        }
        for (size_t i = 0; i < width; i++)
            sums[i] += of_line[i];
    }
    for (size_t i = 0; i < width; i++)
        y[i] = sums[i] * share;
}

void ON_PATH(average_pool)(float *y, const float *x, const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    size_t each = ddprt_input_pixels(geometry) * geometry->channels;
    THREADED(geometry->samples * each)
    for (size_t sample = 0; sample < geometry->samples; sample++) {
        ddprt_conv_geometry of = *geometry;
        FOR_WINDOWS(of, sample, take_average(y + output + channel, x + sample * each + channel, over, &of, width))
    }
}

DDPRT_INLINE void max_backward_window(float *restrict image, const float *restrict grad_output,
                                      const int32_t *restrict indices, window over, size_t width) {
    FOR_PIXELS(over) {
        PRAGMA(omp simd)
        for (size_t i = 0; i < width; i++)
            image[pixel * over.channels + i] +=
                ddprt_float_of(ddprt_bits_of(grad_output[i]) & -(uint32_t)(indices[i] == pixel));
    }
}

DDPRT_INLINE void average_backward_window(float *restrict image, const float *restrict grad_output, window over,
                                          const ddprt_conv_geometry *geometry, size_t width) {
    float share = ddprt_average_share(geometry, over.rows, over.columns);
    FOR_PIXELS(over) {
        PRAGMA(omp simd)
        for (size_t i = 0; i < width; i++)
            image[pixel * over.channels + i] += grad_output[i] * share;
    }
}

static void max_backward(float *image, const float *grad_output, const int32_t *indices, size_t sample,
                         ddprt_conv_geometry of) {
    FOR_WINDOWS(
        of, sample,
        max_backward_window(image + channel, grad_output + output + channel, indices + output + channel, over, width))
}

static void average_backward(float *image, const float *grad_output, size_t sample, ddprt_conv_geometry of) {
    FOR_WINDOWS(of, sample, average_backward_window(image + channel, grad_output + output + channel, over, &of, width))
}

void ON_PATH(pool_gradient)(float *grad_input, const float *grad_output, const int32_t *indices,
                            const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    size_t each = ddprt_input_pixels(geometry) * geometry->channels;
    THREADED(geometry->samples * each)
    for (size_t sample = 0; sample < geometry->samples; sample++) {
        memset(grad_input + sample * each, 0, each * sizeof(float));
        if (indices)
            max_backward(grad_input + sample * each, grad_output, indices, sample, *geometry);
        else
            average_backward(grad_input + sample * each, grad_output, sample, *geometry);
    }
}
