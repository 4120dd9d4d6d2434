/* The kernels for packed bits, codes and random rounding, under the rules of kernels.h. codes.h defines the answers. */
#pragma once

#include "codes.h"
#include "philox.h"

typedef struct {
    ddprt_noise_seed seed;
    size_t first; /* the position of x[0] in the whole tensor */
} ddprt_rounding;

DDPRT_INLINE ddprt_noise_seed ddprt_noise_seed_of(uint64_t key, uint64_t draw) {
    ddprt_random_block block = ddprt_philox(key, draw, 0);
    ddprt_noise_seed seed = {block.a, block.b};
    return seed;
}

DDPRT_INLINE size_t ddprt_packed_nbytes(size_t count, int bits) {
    return count / 8 * bits + (count % 8 * bits + 7) / 8;
}

DDPRT_INLINE ddprt_dtype ddprt_unpacked_dtype(int bits) {
    return bits <= 8 ? DDPRT_U8 : DDPRT_I32;
}

/* `count` values as `records` blocks, of which the last may be short or empty. scaled.h has the layout. */
typedef struct {
    int format;
    size_t block, count, records;
} ddprt_scaled_layout;

typedef struct ddprt_code_kernels {
    /* `count` is the number of unpacked values, and `dtype` is u8 or i32. The spare bits of the last byte are 0. */
    void (*pack_bits)(uint8_t *packed, const void *x, ddprt_dtype dtype, int bits, size_t count, ddprt_stream *stream);
    /* x has ddprt_unpacked_dtype. */
    void (*unpack_bits)(void *x, const uint8_t *packed, int bits, size_t count, ddprt_stream *stream);
    /* It rounds to nearest if `random` is NULL. */
    void (*encode)(uint8_t *codes, const float *x, int format, const ddprt_rounding *random, size_t count,
                   ddprt_stream *stream);
    void (*decode)(float *x, const uint8_t *codes, int format, size_t count, ddprt_stream *stream);
    void (*round_at_random)(float *x, const ddprt_rounding *random, size_t count, ddprt_stream *stream);
    /* Encodes x plus any old residual, which is at `before`. Both return whether the floats are known to be finite,
     * which on a GPU they never are. */
    bool (*scaled_encode)(uint8_t *payload, float *residual, const float *before, const float *x,
                          ddprt_scaled_layout layout, ddprt_stream *stream);
    /* The mean of the senders' payloads, which lie end to end, and are added in that order. */
    bool (*scaled_decode)(float *x, const uint8_t *payloads, size_t senders, ddprt_scaled_layout layout,
                          ddprt_stream *stream);
} ddprt_code_kernels;
