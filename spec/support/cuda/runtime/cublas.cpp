// cuBLAS's matrix products, with every operand checked against its allocation.
#include <cublas_v2.h>
#include <sys/mman.h>

#include <cmath>
#include <set>
#include <vector>

#include "memory.h"
#include "queue.h"
#include "races.h"

using namespace emulated;

struct cublasContext {
    int device;
    cudaStream_t stream = nullptr;
    void *workspace = nullptr;
    size_t workspace_nbytes = 0;
};

namespace {

auto &handles = *new std::set<cublasHandle_t>;

// `rows` and `columns` are as the product sees them, after any transposition.
struct Operand {
    const char *name;
    const void *data;
    cudaDataType type;
    bool is_transposed;
    int64_t rows, columns, leading, stride;

    size_t element_nbytes() const {
        return type == CUDA_R_32F ? 4 : 2;
    }
    float at(int64_t position) const {
        if (type == CUDA_R_32F)
            return static_cast<const float *>(data)[position];
        uint32_t bits = static_cast<const uint16_t *>(data)[position];
        if (type == CUDA_R_16BF)
            return __uint_as_float(bits << 16);
        int exponent = int(bits >> 10) & 31, fraction = int(bits) & 1023;
        float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(float(exponent ? 1024 + fraction : fraction), max(exponent, 1) - 25);
        return bits >> 15 ? -size : size;
    }
    int64_t stored_rows() const {
        return is_transposed ? columns : rows;
    }
    int64_t span() const {
        return rows && columns ? ((is_transposed ? rows : columns) - 1) * leading + stored_rows() : 0;
    }
    size_t nbytes(int batch) const {
        return size_t(rows * columns * (stride ? batch : 1)) * element_nbytes();
    }
    Range range(int batch) const {
        return {data, span() ? size_t(span() + (batch - 1) * stride) * element_nbytes() : 0};
    }
};

// What the factors are cut down to.
enum class Format { f32, tf32, f16, bf16 };

struct Product {
    Operand a, b, c;
    float alpha, beta;
    int batch;
    Format format;
};

template <class Body> cublasStatus_t handle_call(cublasHandle_t handle, Body body) {
    Lock lock;
    if (!handles.count(handle))
        return EMULATED_REFUSE(CUBLAS_STATUS_NOT_INITIALIZED, "the cuBLAS handle was destroyed or never created");
    return body();
}

// A FAST type allows cuBLAS to take 16 bits or TF32, and promises neither. Here each comes in turn as k grows.
Format format_for(cublasComputeType_t compute, int k) {
    if (compute == CUBLAS_COMPUTE_32F || k % 3 == 0)
        return Format::f32;
    return k % 3 == 1 ? Format::tf32 : compute == CUBLAS_COMPUTE_32F_FAST_16F ? Format::f16 : Format::bf16;
}

float narrowed(float value, Format format) {
    if (format == Format::f32 || !std::isfinite(value) || value == 0)
        return value;
    if (format == Format::tf32) { // tensor cores may just ignore the low bits
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        return __uint_as_float(bits >> 13 << 13);
    }
    bool is_half = format == Format::f16;
    int last_bit = is_half ? max(std::ilogb(value), -14) - 10 : max(std::ilogb(value), -126) - 7;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
    return is_half && std::fabs(value) > 65504 ? value * INFINITY : value;
}

// A dense column-major copy.
std::vector<float> pack(const Operand &x, int index, Format format) {
    std::vector<float> packed(size_t(x.rows * x.columns));
    float *next = packed.data();
    for (int64_t j = 0; j < x.columns; j++)
        for (int64_t i = 0; i < x.rows; i++) {
            float value = x.at(index * x.stride + (x.is_transposed ? j + i * x.leading : i + j * x.leading));
            *next++ = narrowed(value, format);
        }
    return packed;
}

void multiply(const Product &product, int index, bool backwards) {
    std::vector<float> a = pack(product.a, index, product.format);
    std::vector<float> b = pack(product.b, index, product.format);
    size_t m = size_t(product.c.rows), k = product.alpha == 0 ? 0 : size_t(product.a.columns);
    for (int64_t j = 0; j < product.c.columns; j++) {
        std::vector<float> sums(m);
        for (size_t step = 0; step < k; step++) {
            size_t l = backwards ? k - 1 - step : step;
            float factor = b[l + size_t(j) * k];
            for (size_t i = 0; i < m; i++)
                sums[i] += a[i + l * m] * factor;
        }
        float *c =
            static_cast<float *>(const_cast<void *>(product.c.data)) + index * product.c.stride + j * product.c.leading;
        for (size_t i = 0; i < m; i++)
            c[i] = product.alpha * sums[i] + (product.beta == 0 ? 0 : product.beta * c[i]);
    }
}

bool is_valid(const Product &product, int device) {
    if (product.c.rows < 0 || product.c.columns < 0 || product.a.columns < 0 || product.batch < 0)
        return EMULATED_REFUSE(false, "cuBLAS: a size is negative");
    for (const Operand &x : {product.a, product.b, product.c}) {
        if (x.leading < max(1, x.stored_rows()))
            return EMULATED_REFUSE(false, "cuBLAS: the leading dimension of %s is %jd, but %s has %jd rows", x.name,
                                   x.leading, x.name, x.stored_rows());
        if (!x.span() || !product.c.span() || !product.batch)
            continue;
        if (x.stride < 0 || uintptr_t(x.data) % x.element_nbytes() || !is_on_device(x.range(product.batch), device))
            return EMULATED_REFUSE(false, "cuBLAS: %s is not inside one allocation of device %d", x.name, device);
    }
    Range written = product.c.range(product.batch);
    if ((product.batch > 1 && product.c.stride < product.c.rows * product.c.columns) ||
        (product.batch &&
         (written.overlaps(product.a.range(product.batch)) || written.overlaps(product.b.range(product.batch)))))
        return EMULATED_REFUSE(false, "cuBLAS: C overlaps A, B or another C");
    return true;
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    Lock lock;
    if (standing_error())
        return CUBLAS_STATUS_NOT_INITIALIZED;
    handles.insert(*handle = new cublasContext{current_device()});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    return handle_call(handle, [&] {
        handles.erase(handle);
        wait_for_device(handle->device);
        delete handle;
        return CUBLAS_STATUS_SUCCESS;
    });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    return handle_call(handle, [&] {
        handle->stream = stream;
        handle->workspace = nullptr;
        return CUBLAS_STATUS_SUCCESS;
    });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t nbytes) {
    return handle_call(handle, [&] {
        if (uintptr_t(workspace) % 256 || (nbytes && !is_on_device({workspace, nbytes}, handle->device)))
            return EMULATED_REFUSE(CUBLAS_STATUS_INVALID_VALUE, "cuBLAS: a workspace is device memory, aligned to 256");
        // Its contents are cuBLAS's now, and each resident page slows every opening of device memory.
        constexpr uintptr_t granule = 64 << 10;
        uintptr_t first = (uintptr_t(workspace) / granule + 1) * granule, end = uintptr_t(workspace) + nbytes;
        if (first < end)
            madvise(reinterpret_cast<void *>(first), (end - first) / granule * granule, MADV_DONTNEED);
        handle->workspace = workspace;
        handle->workspace_nbytes = nbytes;
        return CUBLAS_STATUS_SUCCESS;
    });
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                          int m, int n, int k, const void *alpha, const void *a, cudaDataType a_type,
                                          int lda, long long stride_a, const void *b, cudaDataType b_type, int ldb,
                                          long long stride_b, const void *beta, void *c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batch, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
    return handle_call(handle, [&] {
        if (a_type != b_type || c_type != CUDA_R_32F || (compute != CUBLAS_COMPUTE_32F && a_type != CUDA_R_32F))
            return EMULATED_REFUSE(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLAS: these types do not go together");
        if (handle->device != current_device())
            return EMULATED_REFUSE(CUBLAS_STATUS_EXECUTION_FAILED, "cuBLAS: the handle is device %d's, not %d's",
                                   handle->device, current_device());
        cudaStream_t stream = find_stream("cuBLAS", handle->stream, handle->device);
        if (!stream || standing_error())
            return CUBLAS_STATUS_EXECUTION_FAILED;
        if (!alpha || !beta || is_device_address(uintptr_t(alpha)) || is_device_address(uintptr_t(beta)))
            return EMULATED_REFUSE(CUBLAS_STATUS_INVALID_VALUE, "cuBLAS: alpha and beta must be on the host");
        if (switches().capability < 80 && (a_type == CUDA_R_16BF || compute == CUBLAS_COMPUTE_32F_FAST_16BF))
            return CUBLAS_STATUS_NOT_SUPPORTED;
        Product product = {{"A", a, a_type, transa != CUBLAS_OP_N, m, k, lda, stride_a},
                           {"B", b, b_type, transb != CUBLAS_OP_N, k, n, ldb, stride_b},
                           {"C", c, c_type, false, m, n, ldc, stride_c},
                           *static_cast<const float *>(alpha),
                           *static_cast<const float *>(beta),
                           batch,
                           format_for(compute, k)};
        if (!is_valid(product, handle->device))
            return CUBLAS_STATUS_INVALID_VALUE;
        if (handle->workspace && handle->workspace_nbytes &&
            !is_on_device({handle->workspace, handle->workspace_nbytes}, handle->device))
            return EMULATED_REFUSE(CUBLAS_STATUS_EXECUTION_FAILED, "cuBLAS: the workspace was freed");
        if (!m || !n)
            return CUBLAS_STATUS_SUCCESS;

        // Only a workspace of the stream's own makes results repeat, so without one the order of the sums varies.
        bool backwards = __builtin_parity(unsigned(counters.gemms++)) && !handle->workspace;
        enqueue(stream, [product, backwards, context = *handle] {
            open_device_memory();
            if (context.workspace)
                memset(context.workspace, poison, min(context.workspace_nbytes, size_t(64) << 10));
            for (int index = 0; index < product.batch; index++)
                multiply(product, index, backwards);
            traffic_nbytes += product.a.nbytes(product.batch) + product.b.nbytes(product.batch) +
                              product.c.nbytes(product.batch) * (product.beta == 0 ? 1 : 2);
            return true;
        });
        return CUBLAS_STATUS_SUCCESS;
    });
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                         int m, int n, int k, const float *alpha, const float *a, int lda,
                                         long long stride_a, const float *b, int ldb, long long stride_b,
                                         const float *beta, float *c, int ldc, long long stride_c, int batch) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, CUDA_R_32F, lda, stride_a, b,
                                      CUDA_R_32F, ldb, stride_b, beta, c, CUDA_R_32F, ldc, stride_c, batch,
                                      CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                           int k, const float *alpha, const float *a, int lda, const float *b, int ldb,
                           const float *beta, float *c, int ldc) {
    return cublasSgemmStridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);
}
