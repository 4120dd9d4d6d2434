// Rotary positions, with a table that is laid out as in cpu/sequence/rotary.c.
#include "../access.cuh"
#include "entries.cuh"
#include "heads.h"

namespace ddprt::sequence {
namespace {

__global__ void table_kernel(float *table, ddprt_rotation rotation) {
    size_t pairs = rotation.depth / 2;
    for (size_t i = thread_index(); i < rotation.length * pairs; i += thread_count()) {
        size_t position = i / pairs, pair = i % pairs;
        double angle = (double)position * ddprt_rotary_step(rotation, pair);
        table[position * rotation.depth + pair] = (float)cos(angle);
        table[position * rotation.depth + pairs + pair] = (float)sin(angle);
    }
}

// Each thread turns one pair.
__global__ void rotate_kernel(float *y, const float *x, const float *table, ddprt_rotation rotation, size_t count) {
    size_t pairs = rotation.depth / 2;
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        size_t row = i / pairs, pair = i % pairs, at = row * rotation.depth + pair;
        const float *cosines = table + row / rotation.heads % rotation.length * rotation.depth;
        float first = x[at], second = x[at + pairs], cosine = cosines[pair], sine = cosines[pairs + pair];
        y[at] = first * cosine - second * sine;
        y[at + pairs] = second * cosine + first * sine;
    }
}

} // namespace

void rotate(float *y, const float *x, ddprt_rotation rotation, ddprt_stream *stream) {
    size_t angles = rotation.length * rotation.depth / 2, count = rotation.sequences * rotation.heads * angles;
    float *table = scratch_of<float>(2 * angles, stream);
    if (!table)
        return;
    launch(table_kernel, thread_each(angles, stream), stream, table, rotation);
    launch(rotate_kernel, thread_each(count, stream), stream, y, x, table, rotation, count);
}

} // namespace ddprt::sequence
