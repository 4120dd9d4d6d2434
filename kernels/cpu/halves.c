/* Conversions between f32 and the 16-bit floats that collectives send. These run on the calling thread alone. */
#include "path.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

int32_t ON_PATH(largest_finite)(const float *x, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = ddprt_finite_magnitude(x[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

#ifdef __AVX2__
/* ddprt_to_bf16 in each lane. The compiler packs the results slowly. */
DDPRT_INLINE __m256i eight_to_bf16(__m256 x) {
    __m256i bits = _mm256_castps_si256(x), odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    /* A NaN is quiet already, having come out of a product. */
    __m256 kept = _mm256_blendv_ps(_mm256_castsi256_ps(rounded), x, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    return _mm256_srli_epi32(_mm256_castps_si256(kept), 16);
}

DDPRT_INLINE void store_sixteen(uint16_t *halves, ddprt_dtype dtype, __m256 low, __m256 high) {
    if (dtype == DDPRT_BF16) {
        __m256i both = _mm256_packus_epi32(eight_to_bf16(low), eight_to_bf16(high));
        _mm256_storeu_si256((__m256i *)halves, _mm256_permute4x64_epi64(both, 0xd8));
        return;
    }
    _mm_storeu_si128((__m128i *)halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)(halves + 8), _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
}

DDPRT_INLINE __m256 load_eight(const uint16_t *halves, ddprt_dtype dtype) {
    __m128i eight = _mm_loadu_si128((const __m128i *)halves);
    return dtype == DDPRT_BF16 ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16))
                               : _mm256_cvtph_ps(eight);
}
#endif

DDPRT_INLINE uint16_t to_half(float x, ddprt_dtype dtype) {
    return dtype == DDPRT_BF16 ? ddprt_to_bf16(x) : ddprt_to_f16(x);
}

DDPRT_INLINE float from_half(uint16_t x, ddprt_dtype dtype) {
    return dtype == DDPRT_BF16 ? ddprt_from_bf16(x) : ddprt_from_f16(x);
}

DDPRT_INLINE void narrow(uint16_t *restrict halves, ddprt_dtype dtype, const float *restrict x, float scale,
                         size_t count) {
    size_t i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16)
        store_sixteen(halves + i, dtype, _mm256_loadu_ps(x + i) * scale, _mm256_loadu_ps(x + i + 8) * scale);
#endif
    for (; i < count; i++)
        halves[i] = to_half(scale * x[i], dtype);
}

void ON_PATH(to_halves)(uint16_t *halves, ddprt_dtype dtype, const float *x, float scale, size_t count) {
    if (dtype == DDPRT_BF16)
        narrow(halves, DDPRT_BF16, x, scale, count);
    else
        narrow(halves, DDPRT_F16, x, scale, count);
}

DDPRT_INLINE
void widen(float *restrict x, const uint16_t *restrict halves, ddprt_dtype dtype, float scale, size_t count) {
    size_t i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16) {
        _mm256_storeu_ps(x + i, load_eight(halves + i, dtype) * scale);
        _mm256_storeu_ps(x + i + 8, load_eight(halves + i + 8, dtype) * scale);
    }
#endif
    for (; i < count; i++)
        x[i] = scale * from_half(halves[i], dtype);
}

void ON_PATH(from_halves)(float *x, const uint16_t *halves, ddprt_dtype dtype, float scale, size_t count) {
    if (dtype == DDPRT_BF16)
        widen(x, halves, DDPRT_BF16, scale, count);
    else
        widen(x, halves, DDPRT_F16, scale, count);
}

DDPRT_INLINE
void add(uint16_t *dst, const uint16_t *a, const uint16_t *b, ddprt_dtype dtype, float scale, size_t count) {
    size_t i = 0;
#ifdef __AVX2__
    for (; i + 16 <= count; i += 16)
        store_sixteen(dst + i, dtype, scale * load_eight(a + i, dtype) + scale * load_eight(b + i, dtype),
                      scale * load_eight(a + i + 8, dtype) + scale * load_eight(b + i + 8, dtype));
#endif
    for (; i < count; i++)
        dst[i] = to_half(scale * from_half(a[i], dtype) + scale * from_half(b[i], dtype), dtype);
}

void ON_PATH(add_halves)(uint16_t *dst, const uint16_t *a, const uint16_t *b, ddprt_dtype dtype, float scale,
                         size_t count) {
    if (dtype == DDPRT_BF16)
        add(dst, a, b, DDPRT_BF16, scale, count);
    else
        add(dst, a, b, DDPRT_F16, scale, count);
}
