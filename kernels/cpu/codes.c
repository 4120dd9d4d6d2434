/* Packed bits, codes and random rounding. */
#include "runs.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

/* ---- Packed bits ----
 *
 * A 64-bit word holds eight values of up to 8 bits, or four wider ones. Shifts close or open the gaps between them, in
 * loops that vectorise for any width. Eight values always fill `bits` whole bytes. */

/* Values pass through arrays this long, which stay in the first-level cache and have room for a whole last word. */
enum { RUN = LONGEST_RUN };

typedef union {
    uint8_t bytes[2 * RUN + 16];
    uint16_t shorts[RUN];
    uint32_t longs[RUN / 2];
    uint64_t words[RUN / 4];
} run;

/* Ones in the low `bits` of each field of `field` bits. */
DDPRT_INLINE uint64_t low_bits(int bits, int field) {
    return ((1ULL << bits) - 1) * (field == 64 ? 1 : UINT64_MAX / ((1ULL << field) - 1));
}

/* Moves the value in the upper half of each field down beside the one in the lower half. */
DDPRT_INLINE uint64_t join_halves(uint64_t word, int bits, int field) {
    uint64_t mask = low_bits(bits, field);
    return (word & mask) | (word >> (field / 2 - bits) & mask << bits);
}

DDPRT_INLINE uint64_t part_halves(uint64_t word, int bits, int field) {
    uint64_t mask = low_bits(bits, field);
    return (word & mask) | (word & mask << bits) << (field / 2 - bits);
}

DDPRT_INLINE void pack_narrow(run *restrict packed, run *restrict values, int bits, size_t groups) {
    for (size_t i = 0; i < groups; i++)
        values->words[i] =
            join_halves(join_halves(join_halves(values->words[i], bits, 16), 2 * bits, 32), 4 * bits, 64);
    for (size_t i = 0; i < groups; i++)
        if (bits == 1)
            packed->bytes[i] = (uint8_t)values->words[i];
        else if (bits == 2)
            packed->shorts[i] = (uint16_t)values->words[i];
        else if (bits == 4)
            packed->longs[i] = (uint32_t)values->words[i];
        else
            memcpy(packed->bytes + i * bits, values->words + i, sizeof(uint64_t));
}

DDPRT_INLINE void unpack_narrow(run *restrict values, const run *restrict packed, int bits, size_t groups) {
    for (size_t i = 0; i < groups; i++)
        if (bits == 1 || bits == 2 || bits == 4)
            values->words[i] = bits == 1 ? packed->bytes[i] : bits == 2 ? packed->shorts[i] : packed->longs[i];
        else
            memcpy(values->words + i, packed->bytes + i * bits, sizeof(uint64_t));
    for (size_t i = 0; i < groups; i++)
        values->words[i] =
            part_halves(part_halves(part_halves(values->words[i], 4 * bits, 64), 2 * bits, 32), bits, 16);
}

/* At an odd width the second four values start in the middle of a byte. */
static void pack_wide(run *restrict packed, run *restrict values, int bits, size_t groups) {
    for (size_t i = 0; i < 2 * groups; i++)
        values->words[i] = join_halves(join_halves(values->words[i], bits, 32), 2 * bits, 64);
    for (size_t i = 0; i < groups; i++) {
        uint64_t first = values->words[2 * i], second = values->words[2 * i + 1];
        if (bits % 2)
            second = second << 4 | first >> (4 * bits - 4);
        memcpy(packed->bytes + i * bits, &first, sizeof first);
        memcpy(packed->bytes + i * bits + bits / 2, &second, sizeof second);
    }
}

static void unpack_wide(run *restrict values, const run *restrict packed, int bits, size_t groups) {
    for (size_t i = 0; i < groups; i++) {
        uint64_t second;
        memcpy(values->words + 2 * i, packed->bytes + i * bits, sizeof second);
        memcpy(&second, packed->bytes + i * bits + bits / 2, sizeof second);
        values->words[2 * i + 1] = second >> (bits % 2 * 4);
    }
    for (size_t i = 0; i < 2 * groups; i++)
        values->words[i] = part_halves(part_halves(values->words[i], 2 * bits, 64), bits, 32);
}

/* Signs and masks are the commonest case, and x86 has instructions for them. Both return whether they did the run. */
DDPRT_INLINE bool pack_single_bits(uint8_t *packed, const uint8_t *x, size_t count) {
#ifdef __AVX2__
    for (size_t i = 0; count % 32 == 0 && i < count; i += 32) {
        int word = _mm256_movemask_epi8(_mm256_slli_epi16(_mm256_loadu_si256((const __m256i *)(x + i)), 7));
        memcpy(packed + i / 8, &word, sizeof word);
    }
    return count % 32 == 0;
#else
    return false;
#endif
}

DDPRT_INLINE bool unpack_single_bits(uint8_t *x, const uint8_t *packed, size_t count) {
#ifdef __AVX2__
    const __m256i own_byte = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i own_bit = _mm256_set1_epi64x((int64_t)0x8040201008040201U);
    for (size_t i = 0; count % 32 == 0 && i < count; i += 32) {
        int word;
        memcpy(&word, packed + i / 8, sizeof word);
        __m256i bits = _mm256_and_si256(_mm256_shuffle_epi8(_mm256_set1_epi32(word), own_byte), own_bit);
        _mm256_storeu_si256((__m256i *)(x + i), _mm256_min_epu8(bits, _mm256_set1_epi8(1)));
    }
    return count % 32 == 0;
#else
    return false;
#endif
}

/* Runs the statement with `name` a constant at the widths that divide a byte. */
#define FOR_NARROW_WIDTH(name, bits, ...)                                                                              \
    switch (bits) {                                                                                                    \
        CASE(name, 1, __VA_ARGS__);                                                                                    \
        CASE(name, 2, __VA_ARGS__);                                                                                    \
        CASE(name, 4, __VA_ARGS__);                                                                                    \
        CASE(name, 8, __VA_ARGS__);                                                                                    \
    default: {                                                                                                         \
        const int name = bits;                                                                                         \
        __VA_ARGS__;                                                                                                   \
    }                                                                                                                  \
    }

void ON_PATH(pack_run)(uint8_t *restrict to, const void *restrict x, ddprt_dtype dtype, int bits, size_t count) {
    if (bits == 1 && dtype == DDPRT_U8 && pack_single_bits(to, x, count))
        return;
    run values, packed;
    size_t groups = (count + 7) / 8;
    if (bits > 8) {
        for (size_t i = 0; i < count; i++)
            values.shorts[i] = dtype == DDPRT_U8 ? ((const uint8_t *)x)[i] : (uint16_t)((const int32_t *)x)[i];
        memset(values.bytes + 2 * count, 0, 16);
        pack_wide(&packed, &values, bits, groups);
    } else {
        for (size_t i = 0; i < count; i++)
            values.bytes[i] = dtype == DDPRT_U8 ? ((const uint8_t *)x)[i] : (uint8_t)((const int32_t *)x)[i];
        memset(values.bytes + count, 0, 8);
        FOR_NARROW_WIDTH(B, bits, pack_narrow(&packed, &values, B, groups))
    }
    memcpy(to, packed.bytes, ddprt_packed_nbytes(count, bits));
}

void ON_PATH(unpack_run)(void *restrict x, const uint8_t *restrict from, int bits, size_t count) {
    if (bits == 1 && unpack_single_bits(x, from, count))
        return;
    run values, packed;
    size_t groups = (count + 7) / 8, nbytes = ddprt_packed_nbytes(count, bits);
    memcpy(packed.bytes, from, nbytes);
    memset(packed.bytes + nbytes, 0, 16);
    if (bits > 8) {
        unpack_wide(&values, &packed, bits, groups);
        for (size_t i = 0; i < count; i++)
            /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): unpack_wide has filled `count` or more */
            ((int32_t *)x)[i] = values.shorts[i];
    } else {
        FOR_NARROW_WIDTH(B, bits, unpack_narrow(&values, &packed, B, groups))
        memcpy(x, values.bytes, count);
    }
}

static void pack_bits(uint8_t *packed, const void *x, ddprt_dtype dtype, int bits, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += RUN) {
        const char *values = (const char *)x + first * ddprt_element_nbytes(dtype);
        ON_PATH(pack_run)(packed + first / 8 * bits, values, dtype, bits, least(RUN, count - first));
    }
}

static void unpack_bits(void *x, const uint8_t *packed, int bits, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += RUN) {
        char *values = (char *)x + first * ddprt_element_nbytes(ddprt_unpacked_dtype(bits));
        ON_PATH(unpack_run)(values, packed + first / 8 * bits, bits, least(RUN, count - first));
    }
}

/* ---- Codes and random rounding ---- */

#define FOR_FORMAT(name, format, ...)                                                                                  \
    switch (format) {                                                                                                  \
        CASE(name, DDPRT_E4M3, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_E5M2, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_E2M1, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_E8M0, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_INT8, __VA_ARGS__);                                                                           \
    default: CASE(name, DDPRT_INT4, __VA_ARGS__);                                                                      \
    }

/* The codes are narrowed in a loop of their own. Otherwise the compiler narrows every term that goes into them. */
DDPRT_INLINE void encode_loop(uint8_t *restrict codes, const float *restrict x, int format, bool is_random,
                              ddprt_noise_seed seed, uint32_t position, uint32_t count) {
    uint32_t wide[RUN];
    for (uint32_t i = 0; i < count; i++)
        wide[i] = ddprt_code_of(format, x[i], is_random, ddprt_noise(seed, position + i));
    for (uint32_t i = 0; i < count; i++)
        codes[i] = (uint8_t)wide[i];
}

void ON_PATH(encode_run)(uint8_t *out, const float *x, int format, const ddprt_noise_seed *seed, size_t position,
                         size_t count) {
    if (seed)
        FOR_FORMAT(F, format, encode_loop(out, x, F, true, *seed, position, count))
    else
        FOR_FORMAT(F, format, encode_loop(out, x, F, false, (ddprt_noise_seed){0}, 0, count))
}

static void encode(uint8_t *codes, const float *x, int format, const ddprt_rounding *random, size_t count,
                   ddprt_stream *stream) {
    const ddprt_noise_seed *seed = random ? &random->seed : NULL;
    size_t position = random ? random->first : 0;
    THREADED(count)
    for (size_t first = 0; first < count; first += RUN)
        ON_PATH(encode_run)(codes + first, x + first, format, seed, position + first, least(RUN, count - first));
}

DDPRT_INLINE void decode_loop(float *restrict x, const uint8_t *restrict codes, int format, size_t count) {
    uint32_t wide[RUN];
    for (size_t i = 0; i < count; i++)
        wide[i] = codes[i];
    for (size_t i = 0; i < count; i++)
        x[i] = ddprt_code_value(format, wide[i]);
}

void ON_PATH(decode_run)(float *out, const uint8_t *codes, int format, size_t count) {
    FOR_FORMAT(F, format, decode_loop(out, codes, F, count))
}

static void decode(float *x, const uint8_t *codes, int format, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += RUN)
        ON_PATH(decode_run)(x + first, codes + first, format, least(RUN, count - first));
}

void ON_PATH(round_run)(float *out, const float *x, ddprt_noise_seed seed, uint32_t position, uint32_t count) {
    SAME_OR_APART
    for (uint32_t i = 0; i < count; i++)
        out[i] = ddprt_round_at_random(x[i], ddprt_noise(seed, position + i));
}

static void round_at_random(float *x, const ddprt_rounding *random, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        ON_PATH(round_run)(x + first, x + first, random->seed, random->first + first, least(CHUNK, count - first));
}

/* These are in scaled.c. */
__typeof__(*ddprt_cpu.kernels.codes->scaled_encode) ON_PATH(scaled_encode);
__typeof__(*ddprt_cpu.kernels.codes->scaled_decode) ON_PATH(scaled_decode);

const ddprt_code_kernels ON_PATH(code_table) = {
    pack_bits, unpack_bits, encode, decode, round_at_random, ON_PATH(scaled_encode), ON_PATH(scaled_decode)};
