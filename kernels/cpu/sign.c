/* Scaled signs. A part is encoded in two passes, since its residual depends on its scale; the second follows at once,
 * while the part is in cache. Decoding is one pass. */
#include "bitset.h"
#include "codec.h"
#include "vector.h"

enum { SUMS = DDPRT_LANES == 1 ? 1 : 32, GROUP = 64, TILE_WORDS = DDPRT_SIGN_TILE / DDPRT_WORD_BITS };

/* The sum of the magnitudes of x, or of before + x, which is then left in the residual. */
DDPRT_INLINE double sum_magnitudes(float *residual, const float *before, const float *restrict x, bool feedback,
                                   size_t count) {
    double sums[SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + SUMS <= count; i += SUMS)
#pragma omp simd
        for (size_t lane = 0; lane < SUMS; lane++)
            sums[lane] += fabsf(feedback ? residual[i + lane] = before[i + lane] + x[i + lane] : x[i + lane]);
    for (; i < count; i++)
        total += fabsf(feedback ? residual[i] = before[i] + x[i] : x[i]);
    for (size_t lane = 0; lane < SUMS; lane++)
        total += sums[lane];
    return total;
}

DDPRT_INLINE uint64_t encode_group(float *restrict residual, const float *restrict x, bool feedback, float scale,
                                   size_t first, size_t count) {
    uint8_t codes[GROUP];
    for (size_t i = 0; i < count; i++) {
        float value = feedback ? residual[first + i] : x[first + i];
        codes[i] = ddprt_sign_code(value);
        if (feedback)
            residual[first + i] = value - ddprt_sign_value(ddprt_sign_code(value), scale);
    }
    return bitset_of(codes, count);
}

DDPRT_INLINE void encode_tile(uint32_t *words, float *residual, const float *x, bool feedback, float scale,
                              size_t first, size_t end) {
    for (; first + GROUP <= end; first += GROUP) {
        uint64_t codes = encode_group(residual, x, feedback, scale, first, GROUP);
        memcpy(words + first / DDPRT_WORD_BITS, &codes, sizeof codes);
    }
    uint64_t codes = encode_group(residual, x, feedback, scale, first, end - first);
    memcpy(words + first / DDPRT_WORD_BITS, &codes, ddprt_code_words(end - first, 1) * sizeof *words);
}

static void encode_part(uint32_t *record, float *residual, const float *before, const float *x, size_t count,
                        double *partials) {
    size_t tiles = ddprt_sign_tiles(count);
    THREADED(count)
    for (size_t tile = 0; tile < tiles; tile++) {
        size_t first = tile * DDPRT_SIGN_TILE, length = least(DDPRT_SIGN_TILE, count - first);
        partials[tile] = residual ? sum_magnitudes(residual + first, before + first, x + first, true, length)
                                  : sum_magnitudes(NULL, NULL, x + first, false, length);
    }
    double total = 0;
    for (size_t tile = 0; tile < tiles; tile++)
        total += partials[tile];
    float scale = (float)(total / (double)count);
    record[0] = ddprt_bits_of(scale);
    THREADED(count)
    for (size_t tile = 0; tile < tiles; tile++) {
        size_t first = tile * DDPRT_SIGN_TILE, end = least(first + DDPRT_SIGN_TILE, count);
        if (residual)
            encode_tile(record + DDPRT_SIGN_HEADER, residual, x, true, scale, first, end);
        else
            encode_tile(record + DDPRT_SIGN_HEADER, NULL, x, false, scale, first, end);
    }
}

void ON_PATH(sign_encode)(uint32_t *payload, float *residual, const float *before, const float *buffer,
                          ddprt_sign_parts parts, ddprt_stream *stream) {
    double *partials = stream->scratch(stream, parts.tiles * sizeof(double));
    for (const ddprt_sign_part *part = parts.on_host; partials && part < parts.on_host + parts.count; part++)
        encode_part(payload + part->first_word, residual ? residual + part->offset : NULL,
                    residual ? before + part->offset : NULL, buffer + part->offset, part->count, partials);
}

/* Each sender's record of one part. They are `stride` words apart. */
typedef struct {
    const uint32_t *first;
    size_t stride, count;
} records;

DDPRT_INLINE float decode_value(records from, size_t position) {
    float sum = 0, share = 1 / (float)from.count;
    for (size_t sender = 0; sender < from.count; sender++) {
        const uint32_t *record = from.first + sender * from.stride;
        bool code = record[DDPRT_SIGN_HEADER + position / DDPRT_WORD_BITS] >> (position % DDPRT_WORD_BITS) & 1;
        sum += ddprt_sign_value(code, ddprt_float_of(record[0]) * share);
    }
    return sum;
}

typedef uint32_t word_vector __attribute__((vector_size(sizeof(vector))));

#define BYTE_BITS(at)                                                                                                  \
    1U << (at), 2U << (at), 4U << (at), 8U << (at), 16U << (at), 32U << (at), 64U << (at), 128U << (at)

/* decode_value for a word's values, with the sums in registers. A code of 0 flips the sign bit of the scale. */
DDPRT_INLINE void decode_word(float *x, records from, size_t word) {
    enum { VECTORS = DDPRT_WORD_BITS / LANES };
    static const uint32_t BITS[DDPRT_WORD_BITS] = {BYTE_BITS(0), BYTE_BITS(8), BYTE_BITS(16), BYTE_BITS(24)};
    vector sums[VECTORS];
    UNROLLED
    for (int v = 0; v < VECTORS; v++)
        sums[v] = (vector){0};
    for (size_t sender = 0; sender < from.count; sender++) {
        const uint32_t *record = from.first + sender * from.stride;
        uint32_t scale = ddprt_bits_of(ddprt_float_of(record[0]) * (1 / (float)from.count));
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++) {
            word_vector bits;
            memcpy(&bits, BITS + v * LANES, sizeof bits);
            word_vector is_zero = (word_vector)((bits & record[DDPRT_SIGN_HEADER + word]) == 0);
            sums[v] += (vector)((is_zero & 0x80000000U) ^ scale);
        }
    }
    UNROLLED
    for (size_t v = 0; v < VECTORS; v++)
        AT(x + v * LANES) = sums[v];
}

static void decode_words(float *x, records from, size_t first, size_t end) {
    for (size_t word = first; word < end; word++)
        decode_word(x + word * DDPRT_WORD_BITS, from, word);
}

void ON_PATH(sign_decode)(float *buffer, const uint32_t *payloads, size_t senders, ddprt_sign_parts parts,
                          ddprt_stream *stream) {
    for (const ddprt_sign_part *part = parts.on_host; part < parts.on_host + parts.count; part++) {
        records from = {payloads + part->first_word, parts.words, senders};
        float *x = buffer + part->offset;
        size_t words = LANES > 1 ? part->count / DDPRT_WORD_BITS : 0;
        THREADED(part->count)
        for (size_t first = 0; first < words; first += TILE_WORDS)
            decode_words(x, from, first, least(first + TILE_WORDS, words));
        for (size_t i = words * DDPRT_WORD_BITS; i < part->count; i++)
            x[i] = decode_value(from, i);
    }
}
