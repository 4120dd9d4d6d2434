/* Rotary positions. A table has a row for each position: the cosines of the pairs' angles, and then their sines. */
#include "entries.h"
#include "heads.h"

/* Each position is the last one turned once more, which in f64 is as good as a cosine and a sine, and far cheaper. */
static void fill_table(float *table, ddprt_rotation rotation) {
    size_t pairs = rotation.depth / 2;
    for (size_t pair = 0; pair < pairs; pair++) {
        double step = ddprt_rotary_step(rotation, pair), step_cosine = cos(step), step_sine = sin(step);
        double cosine = 1, sine = 0;
        for (size_t position = 0; position < rotation.length; position++) {
            table[position * rotation.depth + pair] = (float)cosine;
            table[position * rotation.depth + pairs + pair] = (float)sine;
            double next_cosine = cosine * step_cosine - sine * step_sine;
            sine = sine * step_cosine + cosine * step_sine;
            cosine = next_cosine;
        }
    }
}

static void rotate_heads(float *y, const float *x, const float *cosines, size_t heads, size_t pairs) {
    const float *sines = cosines + pairs;
    for (size_t head = 0; head < heads; head++, y += 2 * pairs, x += 2 * pairs)
#pragma omp simd
        for (size_t i = 0; i < pairs; i++) {
            float first = x[i], second = x[pairs + i], cosine = cosines[i], sine = sines[i];
            y[i] = first * cosine - second * sine;
            y[pairs + i] = second * cosine + first * sine;
        }
}

void ON_PATH(rotate)(float *y, const float *x, ddprt_rotation rotation, ddprt_stream *stream) {
    float *table = stream->scratch(stream, rotation.length * rotation.depth * sizeof(float));
    if (!table)
        return;
    fill_table(table, rotation);
    size_t rows = rotation.sequences * rotation.length, width = rotation.heads * rotation.depth;
    THREADED(rows * width)
    for (size_t row = 0; row < rows; row++)
        rotate_heads(y + row * width, x + row * width, table + row % rotation.length * rotation.depth, rotation.heads,
                     rotation.depth / 2);
}
