#include "path.h"

void ON_PATH(matmul)(const ddprt_product *product, ddprt_stream *stream) {
    size_t m = product->m, n = product->n, k = product->k;
    THREADED(product->batch * m * n * k)
    for (size_t line = 0; line < product->batch * m; line++) {
        const float *a = product->a + (product->a_shared ? 0 : line / m * m * k);
        const float *b = product->b + (product->b_shared ? 0 : line / m * k * n);
        for (size_t row = line % m, column = 0; column < n; column++) {
            double sum = 0;
            for (size_t i = 0; i < k; i++)
                sum += (double)a[product->a_transposed ? i * m + row : row * k + i] *
                       b[product->b_transposed ? column * k + i : i * n + column];
            float *out = &product->c[line * n + column];
            *out = (float)(product->alpha * sum + (product->beta == 0 ? 0 : product->beta * *out));
        }
    }
    for (size_t line = 0; line < product->batch * m && product->symmetric; line++)
        for (size_t row = line % m, column = row + 1; column < n; column++)
            product->c[line * n + column] = product->c[(line - row + column) * n + row];
}
