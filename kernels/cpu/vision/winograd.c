/* 3 x 3 convolutions with a quarter of the multiplications, by Winograd's F(4 x 4, 3 x 3), which oneDNN does not offer
 * on most CPUs. Tiles of the image and the filters are transformed to 36 points. At each point the convolution is a
 * matrix product over the channels, and the results are transformed back. Tiles go through in batches that fit a cache.
 */
#include "../strip.h"
#include "methods.h"
#include "transforms.h"

enum { LEAST_TILES = 8, NARROW_TILES = 48, WIDE_TILES = 132, WIDE_FROM = 128 * 128 };

/* An image, and how far into its padding the first tile reaches. */
typedef struct {
    float *values;
    int height, width, top, left;
    size_t channels;
} image;

typedef struct {
    size_t down, across, count, batch;
} tiling;

/* A matrix for each point. Rows and matrices are an odd number of cache lines apart, so that they use all the cache's
 * sets. */
typedef struct {
    float *values;
    size_t row, point;
} matrices;

static size_t odd_lines(size_t floats) {
    return ((floats + LINE_FLOATS - 1) / LINE_FLOATS | 1) * LINE_FLOATS;
}

static tiling tiling_of(int height, int width, const ddprt_conv_geometry *geometry) {
    size_t down = (height + TILE_SIDE - 1) / TILE_SIDE, across = (width + TILE_SIDE - 1) / TILE_SIDE;
    size_t count = geometry->samples * down * across;
    /* Each batch reads all the transformed filters, so large ones call for large batches. */
    return (tiling){down, across, count,
                    least(count, geometry->channels * geometry->outputs > WIDE_FROM ? WIDE_TILES : NARROW_TILES)};
}

bool ON_PATH(winograd_suits)(const ddprt_conv_geometry *geometry) {
    ddprt_conv_dim down = geometry->height, across = geometry->width;
    return down.kernel == FILTER_SIDE && across.kernel == FILTER_SIDE && down.stride == 1 && across.stride == 1 &&
           down.padding < FILTER_SIDE && across.padding < FILTER_SIDE && geometry->channels % STRIP == 0 &&
           geometry->outputs % STRIP == 0 && down.outputs > 2 && across.outputs > 2 &&
           tiling_of(down.outputs, across.outputs, geometry).count >= LEAST_TILES;
}

typedef struct {
    matrices filters, sources, results; /* the filters are [strip of results][source channel][STRIP] */
} workspace;

static bool take_workspace(workspace *space, size_t sources, size_t results, tiling tiles, ddprt_stream *stream) {
    space->filters = (matrices){NULL, STRIP, odd_lines(sources * results)};
    space->sources = (matrices){NULL, odd_lines(sources), odd_lines(tiles.batch * odd_lines(sources))};
    space->results = (matrices){NULL, odd_lines(results), odd_lines(tiles.batch * odd_lines(results))};
    size_t floats = POINTS * (space->filters.point + space->sources.point + space->results.point);
    space->filters.values = stream->scratch(stream, floats * sizeof(float));
    if (!space->filters.values)
        return false;
    space->sources.values = space->filters.values + POINTS * space->filters.point;
    space->results.values = space->sources.values + POINTS * space->sources.point;
    return true;
}

/* The part of a tile's square that lies in its image. */
typedef struct {
    float *first;
    size_t line;
    int top, left, rows, columns;
} patch;

DDPRT_INLINE patch patch_of(image of, tiling tiles, size_t tile, int side) {
    int row = (int)(tile / tiles.across % tiles.down) * TILE_SIDE - of.top;
    int column = (int)(tile % tiles.across) * TILE_SIDE - of.left;
    int top = row < 0 ? -row : 0, left = column < 0 ? -column : 0;
    size_t sample = tile / (tiles.across * tiles.down);
    return (patch){of.values + ((sample * of.height + row + top) * of.width + column + left) * of.channels,
                   of.width * of.channels,
                   top,
                   left,
                   (int)least(side, of.height - row) - top,
                   (int)least(side, of.width - column) - left};
}

/* A tile's rows are too short for the hardware to prefetch, so each tile prefetches the new pixels of the next. */
DDPRT_INLINE void prefetch(patch next, size_t channels, size_t channel) {
    if (channel % LINE_FLOATS != 0)
        return;
    for (int row = 0; row < next.rows; row++)
        for (int column = next.columns > TILE_SIDE ? next.columns - TILE_SIDE : 0; column < next.columns; column++)
            __builtin_prefetch(next.first + row * next.line + column * channels + channel, 0, 2);
}

DDPRT_INLINE void transform_tile(transform which, matrices to, size_t index, image from, tiling tiles, size_t tile) {
    int side = (int)taken_by(which);
    patch part = patch_of(from, tiles, tile, side), next = patch_of(from, tiles, (tile + 1) % tiles.count, side);
    float *points = to.values + index * to.row;
    if (part.rows == side && part.columns == side) {
        for (size_t channel = 0; channel < from.channels; channel += LANES) {
            prefetch(next, from.channels, channel);
            transform_square(which, points + channel, SIDE * to.point, to.point, part.first + channel, part.line,
                             from.channels);
        }
        return;
    }
    _Alignas(64) float padded[SIDE][SIDE][LANES] = {0};
    for (size_t channel = 0; channel < from.channels; channel += LANES) {
        prefetch(next, from.channels, channel);
        for (int row = 0; row < part.rows; row++)
            for (int column = 0; column < part.columns; column++)
                AT(padded[part.top + row][part.left + column]) =
                    AT(part.first + row * part.line + column * from.channels + channel);
        transform_square(which, points + channel, SIDE * to.point, to.point, (float *)padded, (size_t)SIDE * LANES,
                         LANES);
    }
}

static void transform_inputs(matrices to, image from, tiling tiles, size_t first, size_t count) {
    THREADED(count * POINTS * from.channels)
    for (size_t index = 0; index < count; index++)
        transform_tile(FROM_INPUTS, to, index, from, tiles, first + index);
}

static void transform_grad_output(matrices to, image from, tiling tiles, size_t first, size_t count) {
    THREADED(count * POINTS * from.channels)
    for (size_t index = 0; index < count; index++)
        transform_tile(FROM_GRAD_OUTPUT, to, index, from, tiles, first + index);
}

static void write_outputs(image to, matrices from, const float *bias, tiling tiles, size_t first, size_t count) {
    THREADED(count * POINTS * to.channels)
    for (size_t index = 0; index < count; index++) {
        patch part = patch_of(to, tiles, first + index, TILE_SIDE);
        patch next = patch_of(to, tiles, (first + index + 1) % tiles.count, TILE_SIDE);
        for (size_t channel = 0; channel < to.channels; channel += LANES) {
            prefetch(next, to.channels, channel);
            _Alignas(64) float tile[TILE_SIDE][TILE_SIDE][LANES];
            transform_square(TO_OUTPUTS, (float *)tile, (size_t)TILE_SIDE * LANES, LANES,
                             from.values + index * from.row + channel, SIDE * from.point, from.point);
            vector added = bias ? AT(bias + channel) : (vector){0};
            for (int row = 0; row < part.rows; row++)
                for (int column = 0; column < part.columns; column++)
                    AT(part.first + row * part.line + column * to.channels + channel) = AT(tile[row][column]) + added;
        }
    }
}

enum { TAPS = FILTER_SIDE * FILTER_SIDE };

/* `is_backward` swaps the filters' inputs and outputs, and rotates them by 180 degrees. */
static void transform_filters(matrices to, const float *filters, size_t sources, size_t results, bool is_backward) {
    size_t source_step = TAPS * (is_backward ? results : 1), result_step = TAPS * (is_backward ? 1 : sources);
    THREADED(POINTS * sources * results)
    for (size_t left = 0; left < results; left += STRIP)
        for (size_t source = 0; source < sources; source++) {
            _Alignas(64) float taps[TAPS][STRIP];
            const float *from = filters + source * source_step + left * result_step;
            for (size_t result = 0; result < STRIP; result++)
                UNROLLED for (size_t tap = 0; tap < TAPS; tap++) taps[is_backward ? TAPS - 1 - tap : tap][result] =
                    from[result * result_step + tap];
            for (size_t lane = 0; lane < STRIP; lane += LANES)
                transform_square(FROM_FILTER, to.values + left * sources + source * STRIP + lane, SIDE * to.point,
                                 to.point, (float *)taps + lane, (size_t)FILTER_SIDE * STRIP, STRIP);
        }
}

static void write_filters(float *filters, matrices from, size_t channels, size_t outputs) {
    THREADED(POINTS * channels * outputs)
    for (size_t left = 0; left < outputs; left += STRIP)
        for (size_t channel = 0; channel < channels; channel++) {
            _Alignas(64) float taps[TAPS][STRIP];
            for (size_t lane = 0; lane < STRIP; lane += LANES)
                transform_square(TO_FILTER, (float *)taps + lane, (size_t)FILTER_SIDE * STRIP, STRIP,
                                 from.values + left * channels + channel * STRIP + lane, SIDE * from.point, from.point);
            for (size_t output = 0; output < STRIP; output++)
                UNROLLED for (size_t tap = 0; tap < TAPS; tap++)
                    filters[((left + output) * channels + channel) * TAPS + tap] = taps[tap][output];
        }
}

/* results = sources x filters */
static void multiply_by_filters(workspace space, size_t tiles, size_t sources, size_t results) {
    THREADED(tiles * POINTS * results)
    for (size_t point = 0; point < POINTS; point++)
        for (size_t left = 0; left < results; left += STRIP)
            multiply_strip((strip_product){.c = space.results.values + point * space.results.point + left,
                                           .c_row = space.results.row,
                                           .a = space.sources.values + point * space.sources.point,
                                           .a_row = space.sources.row,
                                           .a_step = 1,
                                           .b = space.filters.values + point * space.filters.point + left * sources,
                                           .b_step = STRIP,
                                           .rows = tiles,
                                           .depth = sources});
}

/* filters = sources' x results, or += */
static void multiply_into_filters(workspace space, size_t tiles, size_t sources, size_t results, bool accumulate) {
    THREADED(tiles * POINTS * results)
    for (size_t point = 0; point < POINTS; point++)
        for (size_t left = 0; left < results; left += STRIP) {
            float *sums = space.filters.values + point * space.filters.point + left * sources;
            multiply_strip((strip_product){.c = sums,
                                           .c_row = STRIP,
                                           .start = accumulate ? sums : NULL,
                                           .start_row = STRIP,
                                           .a = space.sources.values + point * space.sources.point,
                                           .a_row = 1,
                                           .a_step = space.sources.row,
                                           .b = space.results.values + point * space.results.point + left,
                                           .b_step = space.results.row,
                                           .rows = sources,
                                           .depth = tiles});
        }
}

static void convolve(image to, image from, const float *filters, const float *bias, bool is_backward,
                     const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    tiling tiles = tiling_of(to.height, to.width, geometry);
    workspace space;
    if (!take_workspace(&space, from.channels, to.channels, tiles, stream))
        return;
    transform_filters(space.filters, filters, from.channels, to.channels, is_backward);
    for (size_t first = 0; first < tiles.count; first += tiles.batch) {
        size_t count = least(tiles.batch, tiles.count - first);
        transform_inputs(space.sources, from, tiles, first, count);
        multiply_by_filters(space, count, from.channels, to.channels);
        write_outputs(to, space.results, bias, tiles, first, count);
    }
}

static image input_image(const float *values, int top, int left, const ddprt_conv_geometry *geometry) {
    return (image){(float *)values, geometry->height.size, geometry->width.size, top, left, geometry->channels};
}

static image output_image(const float *values, int top, int left, const ddprt_conv_geometry *geometry) {
    return (image){(float *)values, geometry->height.outputs, geometry->width.outputs, top, left, geometry->outputs};
}

void ON_PATH(winograd_convolve)(float *y, const float *x, const float *filters, const float *bias,
                                const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    image from = input_image(x, geometry->height.padding, geometry->width.padding, geometry);
    convolve(output_image(y, 0, 0, geometry), from, filters, bias, false, geometry, stream);
}

void ON_PATH(winograd_input_gradient)(float *grad_input, const float *grad_output, const float *filters,
                                      const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    image from = output_image(grad_output, FILTER_SIDE - 1 - geometry->height.padding,
                              FILTER_SIDE - 1 - geometry->width.padding, geometry);
    convolve(input_image(grad_input, 0, 0, geometry), from, filters, NULL, true, geometry, stream);
}

void ON_PATH(winograd_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                       const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    image inputs = input_image(x, geometry->height.padding, geometry->width.padding, geometry);
    image outputs = output_image(grad_output, 0, 0, geometry);
    tiling tiles = tiling_of(outputs.height, outputs.width, geometry);
    workspace space;
    if (!take_workspace(&space, inputs.channels, outputs.channels, tiles, stream))
        return;
    for (size_t first = 0; first < tiles.count; first += tiles.batch) {
        size_t count = least(tiles.batch, tiles.count - first);
        transform_inputs(space.sources, inputs, tiles, first, count);
        transform_grad_output(space.results, outputs, tiles, first, count);
        multiply_into_filters(space, count, inputs.channels, outputs.channels, first > 0);
    }
    write_filters(grad_filters, space.filters, inputs.channels, outputs.channels);
}
