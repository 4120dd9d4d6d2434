// The DCT, as a product through cuBLAS, and the Hadamard transform, whose stages add as the CPU's do.
#include "../access.cuh"
#include "../entries.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

__global__ void dct_matrix_kernel(float *matrix, size_t length) {
    for (size_t i = thread_index(); i < length * length; i += thread_count())
        matrix[i] = ddprt_dct_entry(i < length, ddprt_dct_phase(i / length, i % length, length), length);
}

constexpr size_t HELD = 4096; // floats that go through their stages in shared memory

template <class Index> DDPRT_DEVICE void butterfly(float *x, Index pair, Index distance, float scale) {
    float *a = x + pair + pair / distance * distance, sum = *a + a[distance], difference = *a - a[distance];
    *a = sum * scale;
    a[distance] = difference * scale;
}

// The stages from `inner` up to blocks of `span`, of which the last multiplies by `scale`.
__global__ void hadamard_held_kernel(float *x, size_t count, unsigned inner, unsigned span, float scale) {
    __shared__ float held[HELD];
    size_t step = HELD / span * span;
    for (size_t first = blockIdx.x * step; first < count; first += gridDim.x * step) {
        unsigned length = (unsigned)lesser(step, count - first);
        for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
            held[i] = x[first + i];
        __syncthreads();
        for (unsigned distance = inner; distance < span; distance *= 2) {
            for (unsigned pair = threadIdx.x; pair < length / 2; pair += blockDim.x)
                butterfly(held, pair, distance, 2 * distance == span ? scale : 1);
            __syncthreads();
        }
        for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
            x[first + i] = held[i];
    }
}

__global__ void hadamard_stage_kernel(float *x, size_t count, size_t distance, float scale) {
    for (size_t pair = thread_index(); pair < count / 2; pair += thread_count())
        butterfly(x, pair, distance, scale);
}

} // namespace

void dct(float *x, ddprt_axis axis, bool inverse, ddprt_stream *stream) {
    size_t length = axis.length, count = axis.outer * length * axis.inner, entries = round_up(length * length, 64);
    float *matrix = scratch_of<float>(entries + count, stream);
    if (!matrix)
        return;
    float *lines = matrix + entries;
    launch(dct_matrix_kernel, thread_each(length * length, stream), stream, matrix, length);
    convert(lines, DDPRT_F32, x, DDPRT_F32, count, stream);
    ddprt_product product = {};
    product.c = x, product.k = length, product.alpha = 1, product.factor_dtype = DDPRT_F32;
    if (axis.inner == 1) {
        product.a = lines, product.b = matrix, product.b_transposed = !inverse;
        product.batch = 1, product.m = axis.outer, product.n = length;
    } else {
        product.a = matrix, product.b = lines, product.a_transposed = inverse, product.a_shared = true;
        product.batch = axis.outer, product.m = length, product.n = axis.inner;
    }
    ddprt_stream exact = *stream; // whatever precision the model's products have
    exact.precision = DDPRT_F32;
    matmul(&product, &exact);
}

void dct_tiles(float *x, ddprt_tiling tiling, bool inverse, ddprt_stream *stream) {
    dct(x, ddprt_tile_axis(tiling, false), inverse, stream);
    dct(x, ddprt_tile_axis(tiling, true), inverse, stream);
}

void hadamard(float *x, ddprt_axis axis, ddprt_stream *stream) {
    size_t whole = axis.length * axis.inner, count = axis.outer * whole, span = axis.inner;
    float scale = (float)(1 / sqrt((double)axis.length));
    while (span < whole && 2 * span <= HELD)
        span *= 2;
    if (span > axis.inner)
        launch(hadamard_held_kernel, block_each(divide_up(count, HELD / span * span), stream), stream, x, count,
               axis.inner, span, span == whole ? scale : 1);
    for (size_t distance = span; distance < whole; distance *= 2)
        launch(hadamard_stage_kernel, thread_each(count / 2, stream), stream, x, count, distance,
               2 * distance == whole ? scale : 1);
}

} // namespace ddprt
