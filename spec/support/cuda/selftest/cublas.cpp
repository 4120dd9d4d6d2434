// Matrix products.
#include <cublas_v2.h>

#include "selftest.h"

namespace {

constexpr cublasOperation_t N = CUBLAS_OP_N, T = CUBLAS_OP_T;
const float zero = 0, one = 1, two = 2;

cublasHandle_t new_handle() {
    cublasHandle_t handle;
    OK(cublasCreate(&handle));
    return handle;
}

} // namespace

// [1 2 3; 4 5 6] [1 0 2 0; 0 1 0 1; 1 1 0 3] = [4 5 2 11; 10 11 8 23]
CASE(multiplies_column_major) {
    cublasHandle_t handle = new_handle();
    float *a = upload({1, 4, 2, 5, 3, 6}), *b = upload({1, 0, 1, 0, 1, 1, 2, 0, 0, 0, 1, 3}), *c = fresh(8);
    OK(cublasSgemm(handle, N, N, 2, 4, 3, &one, a, 2, b, 3, &zero, c, 2));
    EXPECT(download(c, 8) == Floats{4, 10, 5, 11, 2, 8, 11, 23});

    float *padded_at = upload({1, 2, 3, NAN, 4, 5, 6}), *bt = upload({1, 0, 2, 0, 0, 1, 0, 1, 1, 1, 0, 3});
    OK(cublasSgemm(handle, T, T, 2, 4, 3, &two, padded_at, 4, bt, 4, &one, c, 2));
    EXPECT(download(c, 8) == Floats{12, 30, 15, 33, 6, 24, 33, 69});

    OK(cublasSgemmStridedBatched(handle, N, N, 2, 2, 3, &one, a, 2, 0, b, 3, 6, &zero, c, 2, 4, 2));
    EXPECT(download(c, 8) == Floats{4, 10, 5, 11, 2, 8, 11, 23} && ddprt_emulation_count("gemms") == 3);
}

CASE(multiplies_in_16_bits) {
    cublasHandle_t handle = new_handle();
    float *c = fresh(1), *ones = upload({1, 1});
    auto dot = [&](const void *a, const void *b, cudaDataType type, cublasComputeType_t compute) {
        return cublasGemmStridedBatchedEx(handle, N, N, 1, 1, 2, &one, a, type, 1, 0, b, type, 2, 0, &zero, c,
                                          CUDA_R_32F, 1, 1, 1, compute, CUBLAS_GEMM_DEFAULT);
    };
    float *halves = upload({__uint_as_float(0xc0003e00)}); // 1.5 and -2 in f16, or 0.125 and -2 in bf16
    OK(dot(halves, halves, CUDA_R_16F, CUBLAS_COMPUTE_32F));
    EXPECT(download(c, 1) == Floats{6.25F});
    OK(dot(halves, halves, CUDA_R_16BF, CUBLAS_COMPUTE_32F));
    EXPECT(download(c, 1) == Floats{4.015625F});
    OK(dot(upload({257, 259}), ones, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_16BF));
    EXPECT(download(c, 1) == Floats{256 + 260});
    OK(dot(upload({65520, 0}), ones, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_16F));
    EXPECT(download(c, 1) == Floats{INFINITY});
}

CASE(may_keep_f32_or_take_tf32) {
    cublasHandle_t handle = new_handle();
    float *a = upload({4097 + 16, 0, 0, 0, 0}), *ones = upload(Floats(5, 1)), *c = fresh(3);
    for (int k : {3, 4, 5})
        OK(cublasGemmStridedBatchedEx(handle, N, N, 1, 1, k, &one, a, CUDA_R_32F, 1, 0, ones, CUDA_R_32F, k, 0, &zero,
                                      c + k - 3, CUDA_R_32F, 1, 1, 1, CUBLAS_COMPUTE_32F_FAST_16BF,
                                      CUBLAS_GEMM_DEFAULT));
    EXPECT(download(c, 3) == Floats{4113, 4112, 4128});
}

CASE(refuses_bad_products) {
    cublasHandle_t handle = new_handle();
    float *a = fresh(6), *b = fresh(12), *c = fresh(8), on_host[6];
    for (cublasStatus_t status :
         {cublasSgemm(handle, N, N, 4, 2, 3, &one, a, 2, b, 3, &zero, c, 2),
          cublasSgemm(handle, T, N, 2, 4, 3, &one, a, 2, b, 3, &zero, c, 2),
          cublasSgemm(handle, N, N, 2, 4, 3, &one, a, 2, b, 4, &zero, c, 2),
          cublasSgemm(handle, N, N, 2, 4, 3, &one, on_host, 2, b, 3, &zero, c, 2),
          cublasSgemm(handle, N, N, 2, 4, 3, &one, a, 2, b, 3, &zero, b, 2),
          cublasSgemm(handle, N, N, 2, 4, 3, a, a, 2, b, 3, &zero, c, 2), cublasSetWorkspace(handle, b + 1, 16)})
        EXPECT(status == CUBLAS_STATUS_INVALID_VALUE);
}

CASE(drops_the_workspace_with_the_stream) {
    cublasHandle_t handle = new_handle();
    float *a = upload({1, 0x1p24, -0x1p24}), *b = upload({1, 1, 1}), *c = fresh(1);
    auto repeats = [&] {
        OK(cublasSgemm(handle, N, N, 1, 1, 3, &one, a, 1, b, 3, &zero, c, 1));
        Floats first = download(c, 1);
        OK(cublasSgemm(handle, N, N, 1, 1, 3, &one, a, 1, b, 3, &zero, c, 1));
        return download(c, 1) == first;
    };
    OK(cublasSetWorkspace(handle, fresh(256), 1024));
    EXPECT(repeats());
    OK(cublasSetStream(handle, nullptr));
    EXPECT(!repeats());
}
