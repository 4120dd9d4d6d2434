/* Parameter freezing, and the change of the weights since they were last averaged (the anchor). Each kernel works in
 * tiles that stay in cache: a dense loop does a tile's arithmetic, and a shuffle compresses or expands its active
 * values. */
#include "freezing.h"

#include "bitset.h"

enum { TILE = 1024, SLACK = 8 }; /* the shuffles touch up to SLACK values past the packed ones */

#ifdef __AVX2__
/* Nibble k of entry m is the position of the k-th bit that is set in m. */
#define NIBBLE(m, bit) (((m) >> (bit)&1U) * (bit) << 4 * __builtin_popcount((m) & ((1U << (bit)) - 1)))
#define ORDER(m)                                                                                                       \
    (NIBBLE(m, 1) | NIBBLE(m, 2) | NIBBLE(m, 3) | NIBBLE(m, 4) | NIBBLE(m, 5) | NIBBLE(m, 6) | NIBBLE(m, 7))
#define ORDER_4(m) ORDER(m), ORDER((m) + 1), ORDER((m) + 2), ORDER((m) + 3)
#define ORDER_16(m) ORDER_4(m), ORDER_4((m) + 4), ORDER_4((m) + 8), ORDER_4((m) + 12)
#define ORDER_64(m) ORDER_16(m), ORDER_16((m) + 16), ORDER_16((m) + 32), ORDER_16((m) + 48)
static const uint32_t PACKING_ORDER[256] = {ORDER_64(0), ORDER_64(64), ORDER_64(128), ORDER_64(192)};

/* 0xff in each of eight bytes whose scalar is frozen. */
DDPRT_INLINE __m128i frozen_of(const uint8_t *active) {
    return _mm_cmpeq_epi8(_mm_loadl_epi64((const __m128i *)active), _mm_setzero_si128());
}
#endif

/* Returns how many values it packed. */
static size_t compress(float *packed, const float *dense, const uint8_t *active, size_t count) {
    size_t i = 0, used = 0;
#ifdef __AVX2__
    for (; i + 8 <= count; i += 8) {
        unsigned mask_bits = ~(unsigned)_mm_movemask_epi8(frozen_of(active + i)) & 0xffU;
        __m256i order = _mm256_srlv_epi32(_mm256_set1_epi32((int)PACKING_ORDER[mask_bits]),
                                          _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        _mm256_storeu_ps(packed + used, _mm256_permutevar8x32_ps(_mm256_loadu_ps(dense + i), order));
        used += __builtin_popcount(mask_bits);
    }
#endif
    for (; i < count; i++) {
        packed[used] = dense[i];
        used += active[i] != 0;
    }
    return used;
}

/* Leaves zeros where frozen, and returns how many of the `available` packed values it took. */
static size_t expand(float *dense, const float *source, size_t available, const uint8_t *active, size_t count) {
    float padded[TILE + SLACK];
    const float *packed = source;
    if (available < count + SLACK) {
        memset(padded + available, 0, (count + SLACK - available) * sizeof(float));
        packed = available ? memcpy(padded, source, available * sizeof(float)) : padded;
    }
    size_t i = 0, used = 0;
#ifdef __AVX2__
    for (; i + 8 <= count; i += 8) {
        __m128i frozen = frozen_of(active + i);
        uint64_t ones = ~(uint64_t)_mm_cvtsi128_si64(frozen) & 0x0101010101010101U;
        uint64_t through = ones * 0x0101010101010101U; /* each byte counts the active scalars up to its own */
        __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)(through - ones)));
        __m256 values = _mm256_permutevar8x32_ps(_mm256_loadu_ps(packed + used), order);
        _mm256_storeu_ps(dense + i, _mm256_andnot_ps(_mm256_castsi256_ps(_mm256_cvtepi8_epi32(frozen)), values));
        used += through >> 56;
    }
#endif
    for (; i < count; i++) {
        dense[i] = ddprt_float_of(ddprt_blend(active[i] != 0, ddprt_bits_of(packed[used]), 0));
        used += active[i] != 0;
    }
    return used;
}

/* Where each chunk's values start among the packed ones. NULL after a fault. */
static const size_t *chunk_starts(const uint8_t *active, size_t count, size_t selected, ddprt_stream *stream) {
    size_t chunks = (count + CHUNK - 1) / CHUNK, total = 0;
    size_t *starts = stream->scratch(stream, chunks * sizeof *starts);
    if (!starts)
        return NULL;
    for (size_t chunk = 0; chunk < chunks; chunk++) {
        starts[chunk] = total;
        for (size_t i = chunk * CHUNK; i < least((chunk + 1) * CHUNK, count); i += 64)
            total += __builtin_popcountll(bitset_of(active + i, least(64, count - i)));
    }
    if (total == selected)
        return starts;
    note_fault(stream, DDPRT_FAULT_SELECTED, (int64_t)total, selected);
    return NULL;
}

static void subtract(float *restrict change, const float *restrict weights, const float *restrict anchor,
                     size_t count) {
    for (size_t i = 0; i < count; i++)
        change[i] = weights[i] - anchor[i];
}

void ON_PATH(pack_change)(float *packed, const float *weights, const float *anchor, const uint8_t *active, size_t count,
                          size_t selected, ddprt_stream *stream) {
    const size_t *starts = active ? chunk_starts(active, count, selected, stream) : NULL;
    if (active && (!starts || selected == 0))
        return;
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        if (!active) {
            subtract(packed + first, weights + first, anchor + first, least(CHUNK, count - first));
            continue;
        }
        float dense[TILE], compressed[TILE + SLACK];
        for (size_t i = first, offset = starts[first / CHUNK]; i < least(first + CHUNK, count); i += TILE) {
            size_t length = least(TILE, count - i);
            subtract(dense, weights + i, anchor + i, length);
            size_t used = compress(compressed, dense, active + i, length);
            memcpy(packed + offset, compressed, used * sizeof(float));
            offset += used;
        }
    }
}

static void advance(float *restrict weights, float *restrict anchor, const float *restrict change, size_t count) {
    for (size_t i = 0; i < count; i++)
        weights[i] = anchor[i] += change[i];
}

void ON_PATH(apply_change)(float *weights, float *anchor, const float *packed, const uint8_t *active, size_t count,
                           size_t selected, ddprt_stream *stream) {
    const size_t *starts = active ? chunk_starts(active, count, selected, stream) : NULL;
    if (active && !starts)
        return;
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        if (!active) {
            advance(weights + first, anchor + first, packed + first, least(CHUNK, count - first));
            continue;
        }
        float dense[TILE];
        for (size_t i = first, offset = starts[first / CHUNK]; i < least(first + CHUNK, count); i += TILE) {
            size_t length = least(TILE, count - i);
            offset += expand(dense, packed + offset, selected - offset, active + i, length);
            advance(weights + i, anchor + i, dense, length);
        }
    }
}

static void check_tile(float *restrict mean, float *restrict magnitude, uint32_t *restrict counters,
                       uint8_t *restrict active, const float *restrict change, float ema, float threshold,
                       size_t count) {
    for (size_t i = 0; i < count; i++)
        active[i] =
            ddprt_check_scalar(mean + i, magnitude + i, counters + i, active[i] != 0, change[i], ema, threshold);
}

void ON_PATH(check_stability)(ddprt_stability of, uint8_t *active, const float *packed, size_t count, size_t selected,
                              ddprt_stream *stream) {
    const size_t *starts = chunk_starts(active, count, selected, stream);
    if (!starts)
        return;
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        float dense[TILE];
        for (size_t i = first, offset = starts[first / CHUNK]; i < least(first + CHUNK, count); i += TILE) {
            size_t length = least(TILE, count - i);
            offset += expand(dense, packed + offset, selected - offset, active + i, length);
            check_tile(of.mean + i, of.magnitude + i, of.counters + i, active + i, dense, of.ema, of.threshold, length);
        }
    }
}

void ON_PATH(digest_mask)(uint64_t *digest, const uint8_t *mask, size_t count, ddprt_stream *stream) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i += 64)
        sum += ddprt_digest_word(bitset_of(mask + i, least(64, count - i)), i / 64);
    *digest = sum;
}
