// Matrix products, through cuBLAS.
#include <limits.h>

#include "entries.cuh"
#include "launch.cuh"

namespace ddprt {
namespace {

// cuBLAS is column-major, where a row-major matrix reads as its transpose. So it is asked for c' = b' a'.
cublasStatus_t multiply(const ddprt_product &product, const ddprt_cuda_queue &queue) {
    if (greater(greater(product.m, product.n), greater(product.k, product.batch)) > INT_MAX)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    int m = (int)product.m, n = (int)product.n, k = (int)product.k;
    return queue.multiply(queue.blas, product.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                          product.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &product.alpha, product.b,
                          product.b_transposed ? k : n, (long long)k * n, product.a, product.a_transposed ? m : k,
                          (long long)m * k, &product.beta, product.c, n, (long long)m * n, (int)product.batch);
}

} // namespace

void matmul(const ddprt_product *product, ddprt_stream *stream) {
    cublasStatus_t status = multiply(*product, *queue_of(stream));
    if (status != CUBLAS_STATUS_SUCCESS && stream->fault->kind == DDPRT_FAULT_NONE)
        *stream->fault = {DDPRT_FAULT_LIBRARY, status, 0};
}

} // namespace ddprt
