// Convolutions as cuBLAS products. Each output pixel's window is written out as a row [tap][channel] of a matrix, a
// bounded number of images at a time.
#include "../entries.cuh"
#include "entries.cuh"

namespace ddprt::vision {
namespace {

constexpr size_t MOST_WINDOW_FLOATS = size_t(1) << 25;

// The filters' gradient is a small matrix summed over very many pixels: as one product it would keep a few
// multiprocessors busy. So parts of the pixels get a sum each, within these bounds.
constexpr size_t MOST_PARTS = 128, LEAST_PART_PIXELS = 256, MOST_PART_FLOATS = size_t(1) << 22;

// Computing an index takes more time than moving a value, so here and below a thread moves N channels.
template <int N> __global__ void im2col(float *windows, const float *x, ddprt_conv_geometry geometry, size_t count) {
    size_t depth = ddprt_taps(&geometry) * geometry.channels;
    for (size_t i = N * thread_index(); i < count; i += N * thread_count()) {
        ImageIndex to = image_index_of(i / depth, geometry.height.outputs, geometry.width.outputs, 1);
        int within = (int)(i % depth), tap = within / (int)geometry.channels, channel = within % (int)geometry.channels;
        int row = to.row * geometry.height.stride - geometry.height.padding + tap / geometry.width.kernel;
        int column = to.column * geometry.width.stride - geometry.width.padding + tap % geometry.width.kernel;
        bool is_inside = row >= 0 && row < geometry.height.size && column >= 0 && column < geometry.width.size;
        size_t pixel = (to.sample * geometry.height.size + row) * geometry.width.size + column;
        store(windows + i, is_inside ? load<N>(x + pixel * geometry.channels + channel) : Values<float, N>{});
    }
}

// col2im. Each thread gathers the terms of its own values from the windows, so it needs no atomics.
template <int N>
__global__ void col2im(float *grad_input, const float *windows, ddprt_conv_geometry geometry, size_t count) {
    for (size_t i = N * thread_index(); i < count; i += N * thread_count()) {
        ImageIndex at = image_index_of(i, geometry.height.size, geometry.width.size, geometry.channels);
        ddprt_range rows = covering(geometry.height, at.row), columns = covering(geometry.width, at.column);
        Values<float, N> sums = {};
        for (int row = rows.first; row < rows.end; row++)
            for (int column = columns.first; column < columns.end; column++) {
                size_t pixel = (at.sample * geometry.height.outputs + row) * geometry.width.outputs + column;
                int tap = (at.row + geometry.height.padding - row * geometry.height.stride) * geometry.width.kernel +
                          at.column + geometry.width.padding - column * geometry.width.stride;
                auto values = load<N>(windows + (pixel * ddprt_taps(&geometry) + tap) * geometry.channels + at.channel);
                for (int e = 0; e < N; e++)
                    sums.at[e] += values.at[e];
            }
        store(grad_input + i, sums);
    }
}

// Transposes each filter from [rows][columns] to [columns][rows], and sums over `parts` arrays of filters.
__global__ void transpose_filters(float *to, const float *from, int rows, int columns, size_t parts, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        ImageIndex at = image_index_of(i, rows, columns, 1);
        float sum = from[i];
        for (size_t part = 1; part < parts; part++)
            sum += from[part * count + i];
        to[(at.sample * columns + at.column) * rows + at.row] = sum;
    }
}

__global__ void repeat_bias(float *y, const float *bias, size_t outputs, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count())
        y[i] = bias[i % outputs];
}

struct Lowering {
    ddprt_conv_geometry geometry;
    ddprt_stream *stream;
    size_t depth, batch, parts;
    float *filters, *windows; // the filters are [part][output][tap][channel]

    Lowering(const ddprt_conv_geometry *of, ddprt_stream *on, size_t most_parts = 1)
        : geometry(*of), stream(on), depth(ddprt_taps(of) * of->channels) {
        size_t pixels = ddprt_output_pixels(of), count = geometry.outputs * depth;
        batch = lesser(geometry.samples, greater<size_t>(1, MOST_WINDOW_FLOATS / (pixels * depth)));
        parts = lesser(most_parts, lesser(batch * pixels / LEAST_PART_PIXELS, MOST_PART_FLOATS / count));
        parts = greater<size_t>(parts, 1);
        size_t before = round_up(parts * count, 64);
        filters = scratch_of<float>(before + batch * pixels * depth, stream);
        windows = filters ? filters + before : nullptr;
    }

    void transpose(float *to, const float *from, size_t rows, size_t columns) const {
        launch(transpose_filters, thread_each(geometry.outputs * depth, stream), stream, to, from, rows, columns, parts,
               geometry.outputs * depth);
    }

    int width_for(const float *images) const {
        return geometry.channels % WIDE<float> == 0 && is_aligned(images) ? WIDE<float> : 1;
    }

    void write(const float *x, size_t pixels) const {
        int width = width_for(x);
        launch(width > 1 ? im2col<WIDE<float>> : im2col<1>, thread_each(pixels * depth / width, stream), stream,
               windows, x, geometry, pixels * depth);
    }

    void sum(float *grad_input, size_t samples) const {
        int width = width_for(grad_input);
        size_t count = samples * ddprt_input_pixels(&geometry) * geometry.channels;
        launch(width > 1 ? col2im<WIDE<float>> : col2im<1>, thread_each(count / width, stream), stream, grad_input,
               windows, geometry, count);
    }

    // Calls use(offset in x, offset in y, samples, output pixels) for each batch.
    template <class Use> void for_batches(Use use) const {
        for (size_t first = 0; first < geometry.samples; first += batch) {
            size_t samples = lesser(batch, geometry.samples - first), pixels = ddprt_output_pixels(&geometry);
            use(first * ddprt_input_pixels(&geometry) * geometry.channels, first * pixels * geometry.outputs, samples,
                samples * pixels);
        }
    }
};

ddprt_product product_of(float *c, const float *a, const float *b, size_t m, size_t n, size_t k, bool accumulate) {
    ddprt_product product = {};
    product.c = c, product.a = a, product.b = b;
    product.batch = 1, product.m = m, product.n = n, product.k = k;
    product.alpha = 1, product.beta = accumulate ? 1 : 0;
    return product;
}

} // namespace

void convolve(float *y, const float *x, const float *filters, const float *bias, const ddprt_conv_geometry *geometry,
              ddprt_stream *stream) {
    Lowering of(geometry, stream);
    if (!of.filters)
        return;
    of.transpose(of.filters, filters, geometry->channels, ddprt_taps(geometry));
    size_t count = geometry->samples * ddprt_output_pixels(geometry) * geometry->outputs;
    if (bias)
        launch(repeat_bias, thread_each(count, stream), stream, y, bias, geometry->outputs, count);
    of.for_batches([&](size_t in_x, size_t in_y, size_t, size_t pixels) {
        of.write(x + in_x, pixels);
        ddprt_product product = product_of(y + in_y, of.windows, of.filters, pixels, geometry->outputs, of.depth, bias);
        product.b_transposed = true;
        matmul(&product, stream);
    });
}

void convolve_input_gradient(float *grad_input, const float *grad_output, const float *filters,
                             const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    Lowering of(geometry, stream);
    if (!of.filters)
        return;
    of.transpose(of.filters, filters, geometry->channels, ddprt_taps(geometry));
    of.for_batches([&](size_t in_x, size_t in_y, size_t samples, size_t pixels) {
        ddprt_product product =
            product_of(of.windows, grad_output + in_y, of.filters, pixels, of.depth, geometry->outputs, false);
        matmul(&product, stream);
        of.sum(grad_input + in_x, samples);
    });
}

void convolve_filter_gradient(float *grad_filters, const float *grad_output, const float *x,
                              const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    Lowering of(geometry, stream, MOST_PARTS);
    if (!of.filters)
        return;
    of.for_batches([&](size_t in_x, size_t in_y, size_t, size_t pixels) {
        auto sum_parts = [&](size_t first, size_t parts, size_t length, bool accumulate) {
            ddprt_product product =
                product_of(of.filters, grad_output + in_y + first * geometry->outputs, of.windows + first * of.depth,
                           geometry->outputs, of.depth, length, accumulate);
            product.a_transposed = true, product.batch = parts;
            if (length > 0)
                matmul(&product, stream);
        };
        of.write(x + in_x, pixels);
        size_t left_over = pixels % of.parts;
        sum_parts(0, of.parts, pixels / of.parts, in_y > 0);
        sum_parts(pixels - left_over, 1, left_over, true);
    });
    of.transpose(grad_filters, of.filters, ddprt_taps(geometry), geometry->channels);
}

} // namespace ddprt::vision
