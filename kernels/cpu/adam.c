#include "optim.h"
#include "path.h"

static void adam_chunk(float *restrict weights, float *restrict mean, float *restrict square,
                       const float *restrict gradients, ddprt_adam_factors by, size_t count) {
    for (size_t i = 0; i < count; i++)
        weights[i] = ddprt_adam_weight(mean + i, square + i, weights[i], gradients[i], by);
}

void ON_PATH(adam)(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by,
                   size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        adam_chunk(weights + first, mean + first, square + first, gradients + first, by, least(CHUNK, count - first));
}
