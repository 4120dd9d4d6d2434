/* Matrix products through oneDNN. */
#include "products.h"
#include "signals.h"

#include <dnnl.h>

enum { FEW_ROWS = 128, PANEL_ROWS = 256, PANEL_COLUMNS = 64, CACHE_WAY_FLOATS = 256, SMALL_PRODUCT = 1 << 21 };

static void sgemm(bool a_transposed, bool b_transposed, size_t m, size_t n, size_t k, float alpha, const float *a,
                  size_t a_stride, const float *b, size_t b_stride, float beta, float *c, size_t c_stride,
                  ddprt_stream *stream) {
    dnnl_status_t status =
        dnnl_sgemm(a_transposed ? 'T' : 'N', b_transposed ? 'T' : 'N', (dnnl_dim_t)m, (dnnl_dim_t)n, (dnnl_dim_t)k,
                   alpha, a, (dnnl_dim_t)a_stride, b, (dnnl_dim_t)b_stride, beta, c, (dnnl_dim_t)c_stride);
    if (status != dnnl_success)
        note_fault(stream, DDPRT_FAULT_LIBRARY, status, 0);
}

/* For a product of few rows, oneDNN reads b in place. If b's rows are a multiple of 1 KiB apart they all fall into
 * the same few cache sets, which halves its speed; so b is copied, a panel at a time. */
static void multiply_by_panels(const ddprt_product *of, ddprt_stream *stream) {
    THREADED(of->n * of->k)
    for (size_t left = 0; left < of->n; left += PANEL_COLUMNS)
        for (size_t top = 0; top < of->k; top += PANEL_ROWS) {
            _Alignas(64) float panel[PANEL_ROWS][PANEL_COLUMNS];
            size_t rows = least(PANEL_ROWS, of->k - top);
            for (size_t row = 0; row < rows; row++)
                memcpy(panel[row], of->b + (top + row) * of->n + left, sizeof panel[row]);
            sgemm(false, false, of->m, PANEL_COLUMNS, rows, of->alpha, of->a + top, of->k, panel[0], PANEL_COLUMNS,
                  top ? 1 : of->beta, of->c + left, of->n, stream);
        }
}

static void multiply_whole(const ddprt_product *of, ddprt_stream *stream) {
    sgemm(of->a_transposed, of->b_transposed, of->m, of->n, of->k, of->alpha, of->a, of->a_transposed ? of->m : of->k,
          of->b, of->b_transposed ? of->k : of->n, of->beta, of->c, of->n, stream);
}

static void multiply(const ddprt_product *of, ddprt_stream *stream) {
    if (ON_PATH(multiply_if_sparse)(of, stream))
        return;
    if (!of->a_transposed && !of->b_transposed && of->m >= 16 && of->m <= FEW_ROWS && of->k >= PANEL_ROWS &&
        of->n % CACHE_WAY_FLOATS == 0)
        multiply_by_panels(of, stream);
    else
        multiply_whole(of, stream);
}

void ON_PATH(matmul)(const ddprt_product *product, ddprt_stream *stream) {
    if (product->reproducible) {
        ON_PATH(multiply_by_tiles)(product, stream);
        return;
    }
    size_t each = product->m * product->n * product->k;
    sigset_t before;
    /* Blocking signals wakes every thread, which takes longer than a small product. */
    int threads = omp_get_max_threads();
    if (product->batch * each < THREADED_FROM)
        omp_set_num_threads(1);
    hold_signals(&before);
    if (product->batch > 1 && product->batch >= (size_t)threads && each <= SMALL_PRODUCT) {
        /* Each thread takes whole products, and oneDNN starts no threads of its own inside a parallel region. */
        THREADED(product->batch * each)
        for (size_t i = 0; i < product->batch; i++) {
            ddprt_product one = ddprt_one_product(*product, i);
            multiply_whole(&one, stream);
        }
    } else {
        for (size_t i = 0; i < product->batch; i++) {
            ddprt_product one = ddprt_one_product(*product, i);
            multiply(&one, stream);
        }
    }
    release_signals(&before);
    omp_set_num_threads(threads);
}
