/* Matrix products: by definition on the scalar path, and through oneDNN on the others. */
#include "path.h"

#if DDPRT_LANES == 1

static void multiply(float *c, const float *a, const float *b, const ddprt_product *of, ddprt_stream *stream) {
    THREADED(of->m * of->n * of->k)
    for (size_t row = 0; row < of->m; row++)
        for (size_t column = 0; column < of->n; column++) {
            double sum = 0;
            for (size_t i = 0; i < of->k; i++)
                sum += (double)a[of->a_transposed ? i * of->m + row : row * of->k + i] *
                       b[of->b_transposed ? column * of->k + i : i * of->n + column];
            float *out = &c[row * of->n + column];
            *out = (float)(of->alpha * sum + (of->beta == 0 ? 0 : of->beta * *out));
        }
}

#else

#include <dnnl.h>

static void multiply(float *c, const float *a, const float *b, const ddprt_product *of, ddprt_stream *stream) {
    dnnl_dim_t m = (dnnl_dim_t)of->m, n = (dnnl_dim_t)of->n, k = (dnnl_dim_t)of->k;
    dnnl_status_t status = dnnl_sgemm(of->a_transposed ? 'T' : 'N', of->b_transposed ? 'T' : 'N', m, n, k, of->alpha, a,
                                      of->a_transposed ? m : k, b, of->b_transposed ? k : n, of->beta, c, n);
    if (status != dnnl_success)
        note_fault(stream, DDPRT_FAULT_LIBRARY, status, 0);
}

#endif

void ON_PATH(matmul)(const ddprt_product *product, ddprt_stream *stream) {
    size_t m = product->m, n = product->n, k = product->k;
    for (size_t i = 0; i < product->batch; i++)
        multiply(product->c + i * m * n, product->a + i * m * k, product->b + i * k * n, product, stream);
}
