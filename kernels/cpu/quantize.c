/* Block quantisation. Each direction is one pass over memory: a block's later loops find it in cache. */
#include "codec.h"
#include "path.h"

/* Codes pass through an array of bytes this long, which keeps each loop simple enough to vectorise. */
enum { RUN = 512 };

DDPRT_INLINE void find_extremes(uint32_t *header, const float *x, size_t count) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (size_t i = 0; i < count; i++) {
        int32_t key = ddprt_flip_order(ddprt_bits_of(x[i]));
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    header[0] = ddprt_flip_order(low);
    header[1] = ddprt_flip_order(high);
}

DDPRT_INLINE void pack_codes(uint8_t *restrict packed, const uint8_t *restrict codes, int bits, size_t nbytes) {
    for (size_t byte = 0; byte < nbytes; byte++) {
        uint8_t joined = 0;
        for (int i = 0; i < 8 / bits; i++)
            joined |= (uint8_t)(codes[byte * (8 / bits) + i] << (i * bits));
        packed[byte] = joined;
    }
}

DDPRT_INLINE void encode_block(uint32_t *record, const float *x, size_t count, int bits, bool stochastic,
                               uint32_t seed) {
    find_extremes(record, x, count);
    ddprt_levels levels = ddprt_levels_of(record[0], record[1], bits);
    for (size_t first = 0; first < count; first += RUN) {
        uint8_t codes[RUN + DDPRT_WORD_BITS];
        uint32_t length = least(RUN, count - first);
        for (uint32_t i = 0; i < length; i++)
            codes[i] = (uint8_t)ddprt_quantized_code(x[first + i], levels,
                                                     stochastic ? ddprt_dither(seed, (uint32_t)first + i) : 0.5F);
        memset(codes + length, 0, DDPRT_WORD_BITS);
        pack_codes((uint8_t *)(record + DDPRT_QUANTIZED_HEADER) + first * bits / 8, codes, bits,
                   ddprt_code_words(length, bits) * sizeof *record);
    }
}

#define FOR_BITS(name, bits, ...)                                                                                      \
    switch (bits) {                                                                                                    \
        CASE(name, 2, __VA_ARGS__);                                                                                    \
        CASE(name, 4, __VA_ARGS__);                                                                                    \
    default: CASE(name, 8, __VA_ARGS__);                                                                               \
    }

void ON_PATH(quantize_encode)(uint32_t *payload, const float *buffer, size_t count, ddprt_quantizer quantizer,
                              ddprt_stream *stream) {
    size_t blocks = (count - 1) / quantizer.block + 1, record_words = ddprt_quantized_words(quantizer.block, quantizer);
    THREADED(count)
    for (size_t block = 0; block < blocks; block++) {
        uint32_t *record = payload + block * record_words, seed = ddprt_dither_seed(quantizer, block);
        size_t first = block * quantizer.block, length = least(quantizer.block, count - first);
        if (quantizer.stochastic)
            FOR_BITS(B, quantizer.bits, encode_block(record, buffer + first, length, B, true, seed))
        else
            FOR_BITS(B, quantizer.bits, encode_block(record, buffer + first, length, B, false, seed))
    }
}

/* Spreads each byte's 2 or 4 codes over a wider integer: byte by byte, GCC would not vectorise the stores. */
DDPRT_INLINE void unpack_codes(uint8_t *restrict codes, const uint8_t *restrict packed, int bits, size_t count) {
    for (size_t i = 0; i < (count * bits + 7) / 8; i++) {
        uint32_t byte = packed[i], four = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303U;
        uint16_t two = (byte | byte << 4) & 0x0f0fU;
        if (bits == 2)
            memcpy(codes + i * sizeof four, &four, sizeof four);
        else
            memcpy(codes + i * sizeof two, &two, sizeof two);
    }
}

DDPRT_INLINE void decode_block(float *restrict x, const uint32_t *record, size_t count, int bits, float twice_share,
                               bool add) {
    ddprt_levels levels = ddprt_levels_of(record[0], record[1], bits);
    for (size_t first = 0; first < count; first += RUN) {
        uint8_t unpacked[RUN];
        const uint8_t *codes = (const uint8_t *)(record + DDPRT_QUANTIZED_HEADER) + first * bits / 8;
        size_t length = least(RUN, count - first);
        if (bits < 8) {
            unpack_codes(unpacked, codes, bits, length);
            codes = unpacked;
        }
        for (size_t i = 0; i < length; i++) {
            /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): unpack_codes has filled `length` or more */
            float share = ddprt_quantized_share(codes[i], levels, twice_share);
            x[first + i] = add ? x[first + i] + share : share;
        }
    }
}

void ON_PATH(quantize_decode)(float *buffer, size_t count, const uint32_t *payloads, size_t senders,
                              ddprt_quantizer quantizer, ddprt_stream *stream) {
    size_t blocks = (count - 1) / quantizer.block + 1, record_words = ddprt_quantized_words(quantizer.block, quantizer);
    size_t words = ddprt_quantized_words(count, quantizer);
    float twice_share = 2 / (float)senders;
    THREADED(count)
    for (size_t block = 0; block < blocks; block++) {
        const uint32_t *record = payloads + block * record_words;
        size_t first = block * quantizer.block, length = least(quantizer.block, count - first);
        FOR_BITS(B, quantizer.bits, decode_block(buffer + first, record, length, B, twice_share, false))
        for (size_t sender = 1; sender < senders; sender++)
            FOR_BITS(B, quantizer.bits,
                     decode_block(buffer + first, record + sender * words, length, B, twice_share, true))
    }
}
