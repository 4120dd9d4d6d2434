/* Block-scaled codes. Each direction is one pass over memory: a block's second loop finds it in cache. */
#include "scaled.h"
#include "path.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

/* Loops of this constant length keep their arrays in registers. It and its half are also the usual blocks. */
enum { UNIT = 32, HALF_UNIT = UNIT / 2 };

/* GCC would unroll a loop of HALF_UNIT before it tries to vectorise it. */
#define VECTORISED PRAGMA(omp simd)

/* ---- Packing a unit's codes, and unpacking their values. GCC's own narrowing would cost more than the codec. ---- */

DDPRT_INLINE void pack_unit(uint8_t *packed, const uint32_t *codes, int bits) {
#if defined __AVX512BW__
    __m256i bytes = _mm256_set_m128i(_mm512_cvtepi32_epi8(_mm512_loadu_si512(codes + 16)),
                                     _mm512_cvtepi32_epi8(_mm512_loadu_si512(codes)));
#elif defined __AVX2__
    const __m256i *from = (const __m256i *)codes;
    __m256i low = _mm256_packus_epi32(_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1));
    __m256i high = _mm256_packus_epi32(_mm256_loadu_si256(from + 2), _mm256_loadu_si256(from + 3));
    __m256i bytes =
        _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
#ifdef __AVX2__
    __m256i pairs = _mm256_maddubs_epi16(bytes, _mm256_set1_epi16(0x1001));
    if (bits == 8)
        _mm256_storeu_si256((__m256i *)packed, bytes);
    else
        _mm_storeu_si128((__m128i *)packed,
                         _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
#else
    for (size_t i = 0; i < (size_t)UNIT * bits / 8; i++)
        packed[i] = (uint8_t)(bits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4);
#endif
}

#ifdef __AVX2__
/* Sixteen codes' values. Each small float is also an f16, which the processor converts. */
DDPRT_INLINE void widen_codes(float *values, __m128i codes, int format) {
    const __m128i int4_values = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
    const __m128i e2m1_high_bytes = _mm_set_epi64x((int64_t)0xc6c4c2c0bebcb880U, 0x464442403e3c3800);
    if (ddprt_scaled_bits(format) == 4)
        codes = _mm_shuffle_epi8(format == DDPRT_INT4 ? int4_values : e2m1_high_bytes, codes);
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), format == DDPRT_E4M3 ? 7 : 8);
    if (format == DDPRT_E4M3) { /* its exponent is one bit shorter, so these are 256 times too small */
        __m256i ones = _mm256_set1_epi16(0x3f80), is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(halves, ones), ones);
        halves = _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves), is_nan);
    }
    float factor = format == DDPRT_E4M3 ? 256 : 1;
#ifdef __AVX512BW__
    if (ddprt_is_integer_format(format))
        _mm512_storeu_ps(values, _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes)));
    else
        _mm512_storeu_ps(values, _mm512_cvtph_ps(halves) * factor);
#else
    __m128i parts[] = {_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)};
    for (size_t i = 0; i < 2; i++, codes = _mm_srli_si128(codes, 8))
        if (ddprt_is_integer_format(format))
            _mm256_storeu_ps(values + 8 * i, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes)));
        else
            _mm256_storeu_ps(values + 8 * i, _mm256_cvtph_ps(parts[i]) * factor);
#endif
}
#endif

DDPRT_INLINE void unpack_unit(float *values, const uint8_t *packed, int format) {
    bool are_bytes = ddprt_scaled_bits(format) == 8;
#ifdef __AVX2__
    __m128i first = _mm_loadu_si128((const __m128i *)packed), nibble = _mm_set1_epi8(0xf);
    __m128i even = _mm_and_si128(first, nibble), odd = _mm_and_si128(_mm_srli_epi16(first, 4), nibble);
    widen_codes(values, are_bytes ? first : _mm_unpacklo_epi8(even, odd), format);
    widen_codes(values + HALF_UNIT,
                are_bytes ? _mm_loadu_si128((const __m128i *)packed + 1) : _mm_unpackhi_epi8(even, odd), format);
#else
    uint32_t codes[UNIT];
    for (size_t i = 0; i < HALF_UNIT; i++) {
        codes[2 * i] = are_bytes ? packed[2 * i] : packed[i] & 0xfU;
        codes[2 * i + 1] = are_bytes ? packed[2 * i + 1] : packed[i] >> 4;
    }
    for (size_t i = 0; i < UNIT; i++)
        values[i] = ddprt_code_value(format, codes[i]);
#endif
}

/* ---- Encoding ---- */

/* The arrays of one call. Without feedback, only `x` counts. */
typedef struct {
    const float *x, *before;
    float *residual;
    bool has_feedback;
} source;

DDPRT_INLINE float value_at(source from, size_t i) {
    return from.has_feedback ? from.x[i] + from.before[i] : from.x[i];
}

DDPRT_INLINE void encode_unit(uint8_t *packed, source from, size_t first, size_t length, int format,
                              ddprt_block_scale scale) {
    uint32_t codes[UNIT] = {0};
    float decoded_scale = ddprt_scale_value(format, scale.stored);
    VECTORISED
    for (size_t i = 0; i < length; i++) {
        float value = value_at(from, first + i);
        codes[i] = ddprt_scaled_code(format, value, scale);
        if (from.has_feedback)
            from.residual[first + i] = value - ddprt_scaled_value(format, codes[i], decoded_scale);
    }
    uint8_t whole[UNIT];
    pack_unit(length == UNIT ? packed : whole, codes, ddprt_scaled_bits(format));
    if (length < UNIT)
        memcpy(packed, whole, ddprt_packed_nbytes(length, ddprt_scaled_bits(format)));
}

/* Returns whether the block is finite. */
DDPRT_INLINE bool encode_block(uint8_t *record, source from, size_t first, size_t length, int format) {
    int32_t largest = 0;
    PRAGMA(omp simd reduction(max : largest))
    for (size_t i = 0; i < length; i++) {
        int32_t magnitude = ddprt_magnitude_bits(value_at(from, first + i));
        largest = magnitude > largest ? magnitude : largest;
    }
    ddprt_block_scale scale = ddprt_block_scale_of(format, largest);
    memcpy(record, &scale.stored, ddprt_scale_nbytes(format));
    uint8_t *packed = record + ddprt_scale_nbytes(format);
    size_t done = 0, bits = ddprt_scaled_bits(format);
    for (; done + UNIT <= length; done += UNIT)
        encode_unit(packed + done / 8 * bits, from, first + done, UNIT, format, scale);
    if (done < length)
        encode_unit(packed + done / 8 * bits, from, first + done, length % UNIT, format, scale);
    return largest < DDPRT_INFINITY_BITS;
}

/* Encodes the values from `first`, which starts a block, to `end`. */
DDPRT_INLINE bool encode_blocks(uint8_t *payload, source from, size_t first, size_t end, size_t block, int format) {
    size_t nbytes = ddprt_scaled_record_nbytes(format, block);
    uint8_t *record = payload + first / block * nbytes;
    bool is_finite = true;
    for (; block == UNIT && first + UNIT <= end; first += UNIT, record += nbytes)
        is_finite &= encode_block(record, from, first, UNIT, format);
    for (; block == HALF_UNIT && first + HALF_UNIT <= end; first += HALF_UNIT, record += nbytes)
        is_finite &= encode_block(record, from, first, HALF_UNIT, format);
    for (; first < end; first += block, record += nbytes)
        is_finite &= encode_block(record, from, first, least(block, end - first), format);
    return is_finite;
}

#define FOR_FORMAT(name, format, ...)                                                                                  \
    switch (format) {                                                                                                  \
        CASE(name, DDPRT_E4M3, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_E2M1, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_INT8, __VA_ARGS__);                                                                           \
    default: CASE(name, DDPRT_INT4, __VA_ARGS__);                                                                      \
    }

/* The values in each thread's share of whole blocks. */
DDPRT_INLINE size_t chunk_of(size_t block) {
    return (CHUNK + block - 1) / block * block;
}

#define THREADED_ALL(elements, flag)                                                                                   \
    PRAGMA(omp parallel for schedule(static) reduction(&& : flag) if ((elements) >= THREADED_FROM))

bool ON_PATH(scaled_encode)(uint8_t *payload, float *residual, const float *before, const float *x,
                            ddprt_scaled_layout layout, ddprt_stream *stream) {
    size_t count = layout.count, block = layout.block, chunk = chunk_of(block);
    size_t nbytes = ddprt_scaled_record_nbytes(layout.format, block), whole = count / block;
    memset(payload + whole * nbytes, 0, (layout.records - whole) * nbytes);
    bool is_finite = true;
    THREADED_ALL(count, is_finite)
    for (size_t first = 0; first < count; first += chunk) {
        size_t end = least(first + chunk, count);
        source fed = {x, before, residual, true}, plain = {x, NULL, NULL, false};
        if (residual)
            FOR_FORMAT(F, layout.format, is_finite &= encode_blocks(payload, fed, first, end, block, F))
        else
            FOR_FORMAT(F, layout.format, is_finite &= encode_blocks(payload, plain, first, end, block, F))
    }
    return is_finite;
}

/* ---- Decoding ---- */

typedef struct {
    size_t count, stride; /* `stride` is the bytes of one payload */
    const uint8_t *end;   /* of the last payload */
    ddprt_mean_factors mean;
} all_senders;

DDPRT_INLINE void add_unit(float *sums, const uint8_t *record, size_t done, size_t length, all_senders senders,
                           int format, bool is_first) {
    uint32_t stored = 0;
    memcpy(&stored, record, ddprt_scale_nbytes(format));
    float scale = ddprt_scale_value(format, stored) * senders.mean.share;
    int bits = ddprt_scaled_bits(format);
    const uint8_t *packed = record + ddprt_scale_nbytes(format) + done / 8 * bits;
    /* A short unit takes in the bytes after it, if there are enough, and their values are dropped. */
    uint8_t padded[UNIT];
    if (length < UNIT && senders.end - packed < UNIT)
        packed = memcpy(memset(padded, 0, UNIT), packed, ddprt_packed_nbytes(length, bits));
    float values[UNIT];
    unpack_unit(values, packed, format);
    for (size_t i = 0; i < UNIT; i++) {
        float value = ddprt_times_scale(format, values[i], scale);
        sums[i] = is_first ? value : sums[i] + value;
    }
}

/* Decodes `length` values of a block, after the first `done`. `largest` keeps the largest magnitude in each lane. */
DDPRT_INLINE void decode_unit(float *restrict x, int32_t *restrict largest, const uint8_t *record, size_t done,
                              size_t length, all_senders senders, int format) {
    float sums[UNIT];
    add_unit(sums, record, done, length, senders, format, true);
    for (size_t sender = 1; sender < senders.count; sender++)
        add_unit(sums, record + sender * senders.stride, done, length, senders, format, false);
    if (senders.mean.divisor != 1)
        for (size_t i = 0; i < UNIT; i++)
            sums[i] /= senders.mean.divisor;
    VECTORISED
    for (size_t i = 0; i < length; i++) {
        int32_t magnitude = ddprt_magnitude_bits(sums[i]);
        largest[i] = magnitude > largest[i] ? magnitude : largest[i];
        x[done + i] = sums[i];
    }
}

/* Decodes the values from `first`, which starts a block, to `end`. Returns whether they are finite. */
DDPRT_INLINE bool decode_blocks(float *x, const uint8_t *payloads, all_senders senders, size_t first, size_t end,
                                size_t block, int format) {
    size_t nbytes = ddprt_scaled_record_nbytes(format, block);
    const uint8_t *record = payloads + first / block * nbytes;
    int32_t largest[UNIT] = {0}, largest_of_rest[UNIT] = {0}; /* the first can stay in registers */
    for (; first < end; first += block, record += nbytes) {
        size_t done = 0, length = least(block, end - first);
        for (; done + UNIT <= length; done += UNIT)
            decode_unit(x + first, largest, record, done, UNIT, senders, format);
        if (done + HALF_UNIT == length)
            decode_unit(x + first, largest, record, done, HALF_UNIT, senders, format);
        else if (done < length)
            decode_unit(x + first, largest_of_rest, record, done, length % UNIT, senders, format);
    }
    int not_finite = 0;
    for (size_t i = 0; i < UNIT; i++)
        not_finite |= (largest[i] >= DDPRT_INFINITY_BITS) | (largest_of_rest[i] >= DDPRT_INFINITY_BITS);
    return !not_finite;
}

bool ON_PATH(scaled_decode)(float *x, const uint8_t *payloads, size_t senders, ddprt_scaled_layout layout,
                            ddprt_stream *stream) {
    size_t count = layout.count, block = layout.block, chunk = chunk_of(block);
    size_t stride = layout.records * ddprt_scaled_record_nbytes(layout.format, block);
    all_senders all = {senders, stride, payloads + senders * stride, ddprt_mean_factors_of(senders)};
    bool is_finite = true;
    THREADED_ALL(count, is_finite)
    for (size_t first = 0; first < count; first += chunk) {
        size_t end = least(first + chunk, count);
        FOR_FORMAT(F, layout.format, is_finite &= decode_blocks(x, payloads, all, first, end, block, F))
    }
    return is_finite;
}
