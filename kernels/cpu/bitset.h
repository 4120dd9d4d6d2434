#pragma once

#include "path.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

/* Bit i says whether mask[i] is not zero, for up to 64 of them. */
DDPRT_INLINE uint64_t bitset_of(const uint8_t *mask, size_t count) {
#ifdef __AVX2__
    if (count == 64) {
        __m256i zero = _mm256_setzero_si256();
        uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *)mask), zero));
        uint32_t high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *)mask + 1), zero));
        return ~(((uint64_t)high << 32) | low);
    }
#endif
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= (uint64_t)(mask[i] != 0) << i;
    return bits;
}

/* A bit for each of 16 keys, which is set if that is over `bound`. */
DDPRT_INLINE uint64_t bits_over(const int32_t *keys, int32_t bound) {
#if defined __AVX2__ && DDPRT_LANES == 16
    return _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(keys), _mm512_set1_epi32(bound));
#elif defined __AVX2__
    __m256i low = _mm256_cmpgt_epi32(_mm256_loadu_si256((const __m256i *)keys), _mm256_set1_epi32(bound));
    __m256i high = _mm256_cmpgt_epi32(_mm256_loadu_si256((const __m256i *)keys + 1), _mm256_set1_epi32(bound));
    return _mm256_movemask_ps((__m256)low) | _mm256_movemask_ps((__m256)high) << 8;
#else
    uint32_t bits = 0;
    for (int i = 0; i < 16; i++)
        bits |= (keys[i] > bound ? 1U : 0) << i;
    return bits;
#endif
}

/* The two functions that list bits may write this many entries past those that they list. */
enum { LIST_SLACK = 10 };

DDPRT_INLINE size_t list_bits_by(int32_t *list, uint64_t bits, int32_t first, int at_once) {
    size_t count = __builtin_popcountll(bits);
    do {
#pragma GCC unroll 10
        for (int i = 0; i < at_once; i++, bits &= bits - 1) {
#ifdef __BMI__
            *list++ = (int32_t)(first + (int64_t)_tzcnt_u64(bits));
#else
            *list++ = first + __builtin_ctzll(bits | 1ULL << 63);
#endif
        }
    } while (bits);
    return count;
}

/* Each lists first + i for each bit i that is set, and returns how many. Several at once leave few branches. */
DDPRT_INLINE size_t list_bits(int32_t *list, uint64_t bits, int32_t first) {
    return list_bits_by(list, bits, first, 4);
}

DDPRT_INLINE size_t list_dense_bits(int32_t *list, uint64_t bits, int32_t first) {
    return list_bits_by(list, bits, first, LIST_SLACK);
}
