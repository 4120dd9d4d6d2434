#pragma once

#include "path.h"

enum { TRANSPOSED_TILE = 8 };

#ifdef __AVX2__
#include <immintrin.h>

DDPRT_INLINE void transpose_whole_tile(float *dst, size_t dst_stride, const float *src, size_t src_stride) {
    for (size_t half = 0; half < TRANSPOSED_TILE; half += 4) {
        __m256 rows[4]; /* four values of row i, and of row i + 4 */
        for (size_t i = 0; i < 4; i++)
            rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(src + i * src_stride + half)),
                                           _mm_loadu_ps(src + (i + 4) * src_stride + half), 1);
        __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(dst + half * dst_stride, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(dst + (half + 1) * dst_stride, _mm256_shuffle_ps(a, b, 0xee));
        _mm256_storeu_ps(dst + (half + 2) * dst_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(dst + (half + 3) * dst_stride, _mm256_shuffle_ps(c, d, 0xee));
    }
}
#endif

/* dst[column][row] = src[row][column], for values of 4 bytes. */
DDPRT_INLINE void transpose_floats(float *dst, size_t dst_stride, const float *src, size_t src_stride, size_t rows,
                                   size_t columns) {
    for (size_t top = 0; top < rows; top += TRANSPOSED_TILE)
        for (size_t left = 0; left < columns; left += TRANSPOSED_TILE) {
#ifdef __AVX2__
            if (top + TRANSPOSED_TILE <= rows && left + TRANSPOSED_TILE <= columns) {
                transpose_whole_tile(dst + left * dst_stride + top, dst_stride, src + top * src_stride + left,
                                     src_stride);
                continue;
            }
#endif
            for (size_t row = top; row < least(top + TRANSPOSED_TILE, rows); row++)
                for (size_t column = left; column < least(left + TRANSPOSED_TILE, columns); column++)
                    copy_element(dst, column * dst_stride + row, src, row * src_stride + column, sizeof(float));
        }
}
