/* The DCT along both sides of each tile, which stays in the cache between the two if its sides suit fast_dct.c. */
#include "../bitset.h"
#include "../transpose.h"
#include "entries.h"
#include "fast_dct.h"

enum { LARGEST_TILE = LONGEST_FAST_DCT * LONGEST_FAST_DCT, SHORTEST_SIDE = 16, SPARSE_SHARE = 16 };

/* Rows of values, which lie `stride` apart. */
typedef struct {
    float *values;
    size_t stride;
} matrix;

/* Transforms the columns of `from`, and leaves them as the rows of `to`. It fetches half of the next tile. */
static void transform_and_turn(matrix to, matrix from, size_t rows, size_t columns, bool inverse, upcoming *next) {
    _Alignas(64) float lines[LONGEST_FAST_DCT * LANES];
    for (size_t left = 0; left < columns; left += LANES) {
        ON_PATH(fast_dct)(lines, LANES, from.values + left, from.stride, rows, inverse);
        for (size_t top = 0; top < rows; top += SHORTEST_SIDE) {
            for (size_t lane = 0; lane < LANES; lane += 8)
                fetch_row(next);
            transpose_floats(to.values + left * to.stride + top, to.stride, lines + top * LANES, LANES, SHORTEST_SIDE,
                             LANES);
        }
    }
}

/* Row k becomes the line whose DCT is 1 at k, and 0 elsewhere. */
static void fill_basis(float *basis, size_t length) {
    _Alignas(64) float identity[LARGEST_TILE];
    memset(identity, 0, length * length * sizeof *identity);
    for (size_t k = 0; k < length; k++)
        identity[k * length + k] = 1;
    for (size_t left = 0; left < length; left += LANES)
        ON_PATH(fast_dct)(basis + left, length, identity + left, length, length, false);
}

/* A bit for each of 16 values. */
DDPRT_INLINE uint64_t bits_not_zero(const float *values) {
#if defined __AVX2__ && DDPRT_LANES == 16
    return _mm512_cmp_ps_mask(AT(values), _mm512_setzero_ps(), _CMP_NEQ_UQ);
#elif defined __AVX2__
    __m256 low = _mm256_cmp_ps(AT(values), _mm256_setzero_ps(), _CMP_NEQ_UQ);
    __m256 high = _mm256_cmp_ps(AT(values + LANES), _mm256_setzero_ps(), _CMP_NEQ_UQ);
    return _mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8;
#else
    uint32_t bits = 0;
    for (int i = 0; i < 16; i++)
        bits |= (values[i] != 0 ? 1U : 0) << i;
    return bits;
#endif
}

static const size_t TOO_MANY = SIZE_MAX;

/* Lists row * LONGEST_FAST_DCT + column for each value that is not zero, and returns how many, or TOO_MANY. */
DDPRT_INLINE size_t list_coefficients(int32_t *listed, matrix tile, size_t height, size_t width) {
    uint64_t bits[LONGEST_FAST_DCT];
    size_t count = 0;
    for (size_t row = 0; row < height; row++) {
        bits[row] = 0;
        UNROLLED for (size_t left = 0; left < width; left += 16) {
            bits[row] |= bits_not_zero(tile.values + row * tile.stride + left) << left;
        }
        count += __builtin_popcountll(bits[row]);
        if (count > height * width / SPARSE_SHARE)
            return TOO_MANY;
    }
    for (size_t row = 0; row < height; row++)
        listed += list_bits(listed, bits[row], (int32_t)(row * LONGEST_FAST_DCT));
    return count;
}

/* With few coefficients, the inverse along the rows is a sum of basis lines, and nothing is transposed. */
DDPRT_INLINE void invert_sparse(matrix tile, float *work, size_t height, size_t width, const float *basis,
                                const int32_t *listed, size_t count, upcoming *next) {
    memset(work, 0, height * width * sizeof *work);
    for (size_t i = 0; i < count; i++) {
        size_t row = (size_t)listed[i] / LONGEST_FAST_DCT, column = (size_t)listed[i] % LONGEST_FAST_DCT;
        float coefficient = tile.values[row * tile.stride + column];
        UNROLLED for (size_t left = 0; left < width; left += LANES) {
            AT(work + row * width + left) += coefficient * AT(basis + column * width + left);
        }
    }
    for (size_t left = 0; left < width; left += LANES) {
        for (size_t row = 0; row < height * LANES / width; row++)
            fetch_row(next);
        ON_PATH(fast_dct)(work + left, width, work + left, width, height, true);
    }
    /* The tile's rows often share a few cache sets, so writing it by columns would be slower than this copy. */
    for (size_t row = 0; row < height; row++) {
        UNROLLED for (size_t left = 0; left < width; left += LANES) {
            AT(tile.values + row * tile.stride + left) = AT(work + row * width + left);
        }
    }
}

/* With a `basis` it is the inverse. */
DDPRT_INLINE void transform_tile(matrix tile, size_t height, size_t width, const float *basis, upcoming next) {
    _Alignas(64) float work[LARGEST_TILE];
    int32_t listed[LARGEST_TILE / SPARSE_SHARE + LIST_SLACK];
    size_t count = basis ? list_coefficients(listed, tile, height, width) : TOO_MANY;
    if (count != TOO_MANY) {
        invert_sparse(tile, work, height, width, basis, listed, count, &next);
        return;
    }
    transform_and_turn((matrix){work, height}, tile, height, width, basis != NULL, &next);
    transform_and_turn(tile, (matrix){work, height}, width, height, basis != NULL, &next);
}

void ON_PATH(dct_tiles)(float *x, ddprt_tiling tiling, bool inverse, ddprt_stream *stream) {
    size_t tiles = ddprt_tile_count(tiling), height = tiling.height, width = tiling.width;
    if (!has_fast_dct(height) || !has_fast_dct(width) || least(height, width) < SHORTEST_SIDE) {
        ON_PATH(dct)(x, ddprt_tile_axis(tiling, false), inverse, stream);
        ON_PATH(dct)(x, ddprt_tile_axis(tiling, true), inverse, stream);
        return;
    }
    _Alignas(64) float basis[LARGEST_TILE];
    if (inverse)
        fill_basis(basis, width);
    THREADED(tiles * height * width)
    for (size_t index = 0; index < tiles; index++) {
        matrix tile = {x + ddprt_tile_start(tiling, index), ddprt_tile_stride(tiling)};
        upcoming next = tile_after(x, tiling, index);
        switch (width) {
            CASE(WIDTH, 16, transform_tile(tile, height, WIDTH, inverse ? basis : NULL, next));
            CASE(WIDTH, 32, transform_tile(tile, height, WIDTH, inverse ? basis : NULL, next));
        default: transform_tile(tile, height, LONGEST_FAST_DCT, inverse ? basis : NULL, next);
        }
    }
}
