/* After a ReLU, half or more of the activations are zero, and so are their gradients. Here each value of `a` that is
 * not zero adds its row of a panel of b, which stays in the first-level cache, to a row of c held in registers. */
#include "bitset.h"
#include "transpose.h"
#include "vector.h"

enum { PANEL_ROWS = 64, PANEL_COLUMNS = 96, STEP = 16, LEAST_SIDE = 32, LARGEST_A = 1 << 22 };

typedef struct {
    const ddprt_product *product;
    const float *a;          /* never transposed */
    const uint64_t *nonzero; /* [block of PANEL_ROWS columns][row] */
} sparse;

static size_t count_nonzero(const float *x, size_t count) {
    uint32_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += x[i] != 0;
    return found;
}

static void mark_nonzero(uint64_t *nonzero, const float *a, size_t m, size_t k) {
    for (size_t row = 0; row < m; row++)
        for (size_t first = 0; first < k; first += PANEL_ROWS) {
            uint8_t is_nonzero[PANEL_ROWS];
            size_t width = least(PANEL_ROWS, k - first);
            for (size_t i = 0; i < width; i++)
                is_nonzero[i] = a[row * k + first + i] != 0;
            nonzero[first / PANEL_ROWS * m + row] = bitset_of(is_nonzero, width);
        }
}

/* Returns whether the panel is finite. If not, no zero may be skipped: zero times infinity is NaN. */
DDPRT_INLINE bool load_panel(float *panel, const ddprt_product *of, size_t top, size_t rows, size_t left,
                             size_t columns) {
    if (of->b_transposed)
        transpose_floats(panel, PANEL_COLUMNS, of->b + left * of->k + top, of->k, columns, rows);
    for (size_t row = 0; row < rows && !of->b_transposed; row++)
        memcpy(panel + row * PANEL_COLUMNS, of->b + (top + row) * of->n + left, columns * sizeof(float));
    uint32_t largest = 0;
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++) {
            uint32_t magnitude = ddprt_bits_of(panel[row * PANEL_COLUMNS + column]) & 0x7fffffffU;
            largest = magnitude > largest ? magnitude : largest;
        }
    return largest < 0x7f800000U;
}

DDPRT_INLINE void prefetch(const float *x, size_t count) {
    for (size_t i = 0; i < count + STEP; i += STEP)
        __builtin_prefetch(x + i, 0, 2);
}

DDPRT_INLINE void multiply_strip(sparse of, size_t left, size_t columns) {
    const ddprt_product product = *of.product;
    _Alignas(64) float panel[PANEL_ROWS * PANEL_COLUMNS];
    for (size_t top = 0; top < product.k; top += PANEL_ROWS) {
        size_t rows = least(PANEL_ROWS, product.k - top), next = top + PANEL_ROWS;
        uint64_t forced = load_panel(panel, &product, top, rows, left, columns) ? 0 : UINT64_MAX >> (PANEL_ROWS - rows);
        float beta = top ? 1 : product.beta;
        for (size_t row = 0; row < product.m; row++) {
            float *c = product.c + row * product.n + left;
            /* These strides are too long for the hardware to prefetch. */
            if (row + 4 < product.m)
                prefetch(c + 4 * product.n, columns);
            if (!product.b_transposed && row < PANEL_ROWS && next + row < product.k)
                prefetch(product.b + (next + row) * product.n + left, columns);
            for (size_t line = 2 * row; product.b_transposed && next < product.k && line < least(2 * row + 2, columns);
                 line++)
                prefetch(product.b + (left + line) * product.k + next, PANEL_ROWS);
            const float *a = of.a + row * product.k + top;
            vector sums[PANEL_COLUMNS / LANES] = {0};
            for (uint64_t bits = of.nonzero[top / PANEL_ROWS * product.m + row] | forced; bits; bits &= bits - 1) {
                size_t i = __builtin_ctzll(bits);
                UNROLLED for (size_t v = 0; v < columns / LANES; v++) sums[v] +=
                    a[i] * AT(panel + i * PANEL_COLUMNS + v * LANES);
            }
            if (beta == 0) {
                UNROLLED for (size_t v = 0; v < columns / LANES; v++) AT(c + v * LANES) = product.alpha * sums[v];
            } else {
                UNROLLED for (size_t v = 0; v < columns / LANES; v++) AT(c + v * LANES) =
                    product.alpha * sums[v] + beta * AT(c + v * LANES);
            }
        }
    }
}

bool ON_PATH(multiply_if_sparse)(const ddprt_product *product, ddprt_stream *stream) {
    size_t m = product->m, n = product->n, k = product->k;
    if (m < LEAST_SIDE || k < LEAST_SIDE || n < (size_t)2 * PANEL_COLUMNS || n % STEP != 0 || m * k > LARGEST_A)
        return false;
    /* A transposed b has to be transposed back, which costs part of the gain. */
    if (100 * count_nonzero(product->a, m * k) > (product->b_transposed ? 55 : 60) * m * k)
        return false;
    size_t words = (k + PANEL_ROWS - 1) / PANEL_ROWS * m;
    uint64_t *nonzero =
        stream->scratch(stream, words * sizeof *nonzero + (product->a_transposed ? m * k * sizeof(float) : 0));
    if (!nonzero)
        return true;
    sparse of = {product, product->a, nonzero};
    if (product->a_transposed) {
        float *transposed = (float *)(nonzero + words);
        transpose_floats(transposed, k, product->a, m, k, m);
        of.a = transposed;
    }
    mark_nonzero(nonzero, of.a, m, k);
    THREADED(m * n)
    for (size_t left = 0; left < n; left += PANEL_COLUMNS)
        switch (least(PANEL_COLUMNS, n - left) / STEP) {
            CASE(STEPS, 1, multiply_strip(of, left, (size_t)STEPS * STEP));
            CASE(STEPS, 2, multiply_strip(of, left, (size_t)STEPS * STEP));
            CASE(STEPS, 3, multiply_strip(of, left, (size_t)STEPS * STEP));
            CASE(STEPS, 4, multiply_strip(of, left, (size_t)STEPS * STEP));
            CASE(STEPS, 5, multiply_strip(of, left, (size_t)STEPS * STEP));
        default: multiply_strip(of, left, PANEL_COLUMNS);
        }
    return true;
}
