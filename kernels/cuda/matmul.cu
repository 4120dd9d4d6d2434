// Matrix products, through cuBLAS.
#include <limits.h>

#include "access.cuh"
#include "entries.cuh"
#include "launch.cuh"

namespace ddprt {
namespace {

// cuBLAS is column-major, where a row-major matrix reads as its transpose. So it is asked for c' = b' a'.
cublasStatus_t multiply(const ddprt_product &product, ddprt_dtype precision, const ddprt_cuda_queue &queue) {
    if (greater(greater(product.m, product.n), greater(product.k, product.batch)) > INT_MAX)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    int m = (int)product.m, n = (int)product.n, k = (int)product.k;
    cublasOperation_t of_a = product.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    cublasOperation_t of_b = product.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    int a_leading = product.a_transposed ? m : k, b_leading = product.b_transposed ? k : n, batch = (int)product.batch;
    long long a_stride = product.a_shared ? 0 : (long long)m * k, b_stride = product.b_shared ? 0 : (long long)k * n;
    long long c_stride = (long long)m * n;
    if (precision == DDPRT_F32 && product.factor_dtype == DDPRT_F32)
        return queue.multiply(queue.blas, of_b, of_a, n, m, k, &product.alpha, product.b, b_leading, b_stride,
                              product.a, a_leading, a_stride, &product.beta, product.c, n, c_stride, batch);
    // Tensor cores, which add in f32. Factors that are still stored in f32 have been rounded, so it makes no
    // difference whether cuBLAS takes them as 16 bits, TF32 or f32.
    cudaDataType type = product.factor_dtype == DDPRT_F16    ? CUDA_R_16F
                        : product.factor_dtype == DDPRT_BF16 ? CUDA_R_16BF
                                                             : CUDA_R_32F;
    cublasComputeType_t compute = type != CUDA_R_32F       ? CUBLAS_COMPUTE_32F
                                  : precision == DDPRT_F16 ? CUBLAS_COMPUTE_32F_FAST_16F
                                                           : CUBLAS_COMPUTE_32F_FAST_16BF;
    return queue.multiply_mixed(queue.blas, of_b, of_a, n, m, k, &product.alpha, product.b, type, b_leading, b_stride,
                                product.a, type, a_leading, a_stride, &product.beta, product.c, CUDA_R_32F, n, c_stride,
                                batch, compute, CUBLAS_GEMM_DEFAULT);
}

__global__ void mirror_kernel(float *c, size_t side, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        size_t line = i / side, row = line % side, column = i % side;
        if (column > row)
            c[i] = c[(line - row + column) * side + row];
    }
}

// The GPU's compute capability, such as 75, if that is too low for the precision. Else 0.
int capability_too_low_for(ddprt_dtype precision) {
    int gpu = 0, major = 0, minor = 0;
    cudaGetDevice(&gpu);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu);
    return precision == DDPRT_BF16 && major < 8 ? 10 * major + minor : 0;
}

} // namespace

void matmul(const ddprt_product *product, ddprt_stream *stream) {
    cublasStatus_t status = multiply(*product, stream->precision, *queue_of(stream));
    if (status != CUBLAS_STATUS_SUCCESS && stream->fault->kind == DDPRT_FAULT_NONE)
        *stream->fault = {DDPRT_FAULT_LIBRARY, status, capability_too_low_for(stream->precision)};
    // cuBLAS has no batched product of one triangle, so it has computed both.
    size_t count = product->batch * product->m * product->n;
    if (product->symmetric)
        launch(mirror_kernel, thread_each(count, stream), stream, product->c, product->n, count);
}

} // namespace ddprt
