// Gram-Schmidt for all the low-rank factors of a bucket in one launch, and for any that Cholesky QR leaves unfinished.
// Each block handles one matrix, and a thread keeps the same rows throughout, so threads share nothing but sums. Those
// are in f64, which holds the square of any f32. Up to rank 4, a well-conditioned factor takes a shorter way.
#include "block.cuh"
#include "cholesky_qr.cuh"
#include "entries.cuh"
#include "philox.h"

namespace ddprt {
namespace {

constexpr int MOST_THREADS = 512;
constexpr int THREAD_ROWS = 4; // loaded together
constexpr int GROUP = 4;       // the earlier columns that one pass deals with
constexpr int MOST_ATTEMPTS = 256;

// Up to GROUP consecutive columns.
struct Group {
    const float *first;
    int count;
};

DDPRT_DEVICE void read_rows(float (&values)[THREAD_ROWS], const float *column, size_t row, size_t end) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++)
        values[r] = row + r * blockDim.x < end ? column[row + r * blockDim.x] : 0;
}

DDPRT_DEVICE void read_group(float (&values)[GROUP][THREAD_ROWS], Group group, size_t row, size_t length) {
#pragma unroll
    for (int g = 0; g < GROUP; g++)
        read_rows(values[g], group.first + g * length, row, g < group.count ? length : 0);
}

// One pass over a column. It multiplies it by `scale`, subtracts the columns of `removed` times the dot
// products that `overlaps` holds from the last pass, and then leaves there its dot products with those of `measured`.
// Returns its norm.
DDPRT_DEVICE double pass(float *column, size_t length, double scale, Group removed, Group measured, double *overlaps) {
    __shared__ double of_warp[(GROUP + 1) * MOST_THREADS / WARP];
    float amounts[GROUP];
#pragma unroll
    for (int g = 0; g < GROUP; g++)
        amounts[g] = g < removed.count ? (float)(overlaps[g] * scale) : 0;

    double dots[GROUP] = {}, squares = 0;
    for (size_t row = threadIdx.x; row < length; row += THREAD_ROWS * blockDim.x) {
        float x[THREAD_ROWS], others[GROUP][THREAD_ROWS];
        read_rows(x, column, row, length);
        read_group(others, removed.count > 0 ? removed : measured, row, length);
        if (removed.count > 0) {
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; r++) {
                x[r] = scale == 1 ? x[r] : (float)(x[r] * scale);
#pragma unroll
                for (int g = 0; g < GROUP; g++)
                    x[r] = fmaf(-amounts[g], others[g][r], x[r]);
                if (row + r * blockDim.x < length)
                    column[row + r * blockDim.x] = x[r];
            }
            if (measured.count > 0 && measured.first != removed.first)
                read_group(others, measured, row, length);
        }
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            squares = fma((double)x[r], (double)x[r], squares);
#pragma unroll
        for (int g = 0; g < GROUP; g++)
            if (g < measured.count) {
#pragma unroll
                for (int r = 0; r < THREAD_ROWS; r++)
                    dots[g] = fma((double)x[r], (double)others[g][r], dots[g]);
            }
    }

    // The sum of squares goes after the dot products, and all of them share two barriers.
#pragma unroll
    for (int g = 0; g <= GROUP; g++)
        if (g <= measured.count) {
            double sum = warp_reduce(g < measured.count ? dots[g % GROUP] : squares);
            if (lane_index() == 0)
                of_warp[warp_index() * (GROUP + 1) + g] = sum;
        }
    __syncthreads();
    if ((int)threadIdx.x <= measured.count) {
        double sum = 0;
        for (int warp = 0; warp < warp_count(); warp++)
            sum += of_warp[warp * (GROUP + 1) + threadIdx.x];
        overlaps[threadIdx.x] = sum;
    }
    __syncthreads();
    return sqrt(overlaps[measured.count]);
}

DDPRT_DEVICE void scale_by(float *column, size_t length, double scale) {
    for (size_t row = threadIdx.x; row < length; row += THREAD_ROWS * blockDim.x) {
        float x[THREAD_ROWS];
        read_rows(x, column, row, length);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            if (row + r * blockDim.x < length)
                column[row + r * blockDim.x] = (float)(x[r] * scale);
    }
}

// Makes column j a unit vector orthogonal to those before it, unless it is zero, not finite or dependent.
DDPRT_DEVICE bool orthonormalize_column(float *columns, size_t j, size_t length) {
    __shared__ double overlaps[GROUP + 1];
    float *column = columns + j * length;
    // Each group is projected out twice, since one round leaves a nearly dependent column far from orthogonal.
    size_t groups = divide_up(j, GROUP), turns = 2 * groups;
    Group removed = {columns, 0};
    double norm = 1;
    for (size_t turn = 0; turn <= turns; turn++) {
        size_t first = (turn < groups ? turn : turn - groups) * GROUP;
        Group measured =
            turn < turns ? Group{columns + first * length, (int)lesser<size_t>(j - first, GROUP)} : Group{columns, 0};
        norm = pass(column, length, turn == 1 ? 1 / norm : 1, removed, measured, overlaps);
        if (turn == 0 && !(norm > 0 && norm <= DBL_MAX))
            return false;
        removed = measured;
    }
    if (j > 0 && norm < DDPRT_DEPENDENT_BELOW)
        return false;
    scale_by(column, length, 1 / norm);
    return true;
}

DDPRT_DEVICE void gram_schmidt(float *columns, size_t length, size_t rank, size_t index, uint64_t seed) {
    for (size_t j = 0; j < rank; j++)
        for (int attempt = 0; !orthonormalize_column(columns, j, length) && attempt < MOST_ATTEMPTS; attempt++)
            for (size_t row = threadIdx.x; row < length; row += blockDim.x)
                columns[j * length + row] = ddprt_redrawn_value(seed, index, j, attempt, row);
}

// The entries of a lower triangle of GROUP rows.
constexpr int TRIANGLE = GROUP * (GROUP + 1) / 2;

DDPRT_DEVICE int entry_of(int i, int j) {
    return i * (i + 1) / 2 + j;
}

// Gives every thread the lower triangle of the columns' dot products.
DDPRT_DEVICE void gram_matrix(double (&gram)[TRIANGLE], Group group, size_t length) {
    __shared__ double of_warp[TRIANGLE * MOST_THREADS / WARP], of_block[TRIANGLE];
    for (size_t row = threadIdx.x; row < length; row += THREAD_ROWS * blockDim.x) {
        float x[GROUP][THREAD_ROWS];
        read_group(x, group, row, length);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
#pragma unroll
            for (int i = 0; i < GROUP; i++)
#pragma unroll
                for (int j = 0; j <= i; j++)
                    gram[entry_of(i, j)] = fma((double)x[i][r], (double)x[j][r], gram[entry_of(i, j)]);
    }
    int entries = entry_of(group.count, 0);
#pragma unroll
    for (int entry = 0; entry < TRIANGLE; entry++)
        if (entry < entries) {
            double sum = warp_reduce(gram[entry]);
            if (lane_index() == 0)
                of_warp[warp_index() * TRIANGLE + entry] = sum;
        }
    __syncthreads();
    if ((int)threadIdx.x < entries) {
        double sum = 0;
        for (int warp = 0; warp < warp_count(); warp++)
            sum += of_warp[warp * TRIANGLE + threadIdx.x];
        of_block[threadIdx.x] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int entry = 0; entry < TRIANGLE; entry++)
        gram[entry] = entry < entries ? of_block[entry] : 0;
}

// One round of Cholesky QR in f64: two passes, where Gram-Schmidt takes 14 at rank 4. Its error is about 1e-15 over the
// determinant of the normalised columns' Gram matrix. If f32 would show that, it returns false and changes nothing.
DDPRT_DEVICE bool cholesky_qr_in_block(float *columns, size_t length, int rank) {
    constexpr double LEAST_DETERMINANT = 1e-7;
    Group group = {columns, rank};
    double lower[TRIANGLE] = {}, determinant = 1; // the factor replaces the Gram matrix, with its diagonal inverted
    gram_matrix(lower, group, length);
#pragma unroll
    for (int i = 0; i < GROUP; i++)
#pragma unroll
        for (int j = 0; j <= i; j++) {
            if (i >= rank)
                continue;
            double left = lower[entry_of(i, j)];
#pragma unroll
            for (int k = 0; k < j; k++)
                left -= lower[entry_of(i, k)] * lower[entry_of(j, k)];
            if (j == i)
                determinant *= left > 0 ? left / lower[entry_of(i, i)] : 0;
            lower[entry_of(i, j)] = j == i ? 1 / sqrt(left) : left * lower[entry_of(j, j)];
        }
    if (!(determinant >= LEAST_DETERMINANT))
        return false;

    for (size_t row = threadIdx.x; row < length; row += THREAD_ROWS * blockDim.x) {
        float x[GROUP][THREAD_ROWS];
        read_group(x, group, row, length);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
            double unit[GROUP];
#pragma unroll
            for (int i = 0; i < GROUP; i++) {
                unit[i] = x[i][r];
#pragma unroll
                for (int j = 0; j < i; j++)
                    unit[i] = fma(-lower[entry_of(i, j)], unit[j], unit[i]);
                unit[i] *= lower[entry_of(i, i)];
                if (i < rank && row + r * blockDim.x < length)
                    columns[i * length + row + r * blockDim.x] = (float)unit[i];
            }
        }
    }
    return true;
}

DDPRT_SHARED_CODE Factor factor_of(float *all, ddprt_factor which, const ddprt_matrix &matrix, size_t index) {
    Factor factor = {};
    factor.columns = all + (which == DDPRT_FACTOR_P ? matrix.p_offset : matrix.q_offset);
    factor.length = which == DDPRT_FACTOR_P ? matrix.rows : matrix.columns;
    factor.rank = matrix.rank;
    factor.index = index;
    return factor;
}

__global__ void __launch_bounds__(MOST_THREADS, 1)
    low_ranks_kernel(float *all, ddprt_factor which, ddprt_matrices matrices, uint64_t seed) {
    for (size_t index = blockIdx.x; index < matrices.count; index += gridDim.x) {
        Factor of = factor_of(all, which, matrices.on_device[index], index);
        if (of.rank == 0 || of.rank >= DDPRT_CHOLESKY_FROM_RANK)
            continue;
        if (of.rank > GROUP || !cholesky_qr_in_block(of.columns, of.length, (int)of.rank))
            gram_schmidt(of.columns, of.length, of.rank, index, seed);
    }
}

__global__ void __launch_bounds__(MOST_THREADS, 1) unfinished_kernel(Factors factors) {
    const Factor of = factors.at[blockIdx.x];
    if (!*of.accurate_after)
        gram_schmidt(of.columns, of.length, of.rank, of.index, factors.seed);
}

void orthonormalize_high_ranks(Factors &factors, ddprt_stream *stream) {
    if (factors.count > 0 && cholesky_qr(factors, stream))
        launch(unfinished_kernel, {(size_t)factors.count, MOST_THREADS}, stream, factors);
    factors.count = 0;
}

} // namespace

void orthonormalize(float *all, ddprt_factor which, ddprt_matrices matrices, uint64_t seed, ddprt_stream *stream) {
    Factors high_ranks = {{}, 0, seed};
    size_t longest = 0;
    for (size_t index = 0; index < matrices.count; index++) {
        Factor factor = factor_of(all, which, matrices.on_host[index], index);
        if (factor.rank >= DDPRT_CHOLESKY_FROM_RANK)
            high_ranks.at[high_ranks.count++] = factor;
        else if (factor.rank > 0)
            longest = greater(longest, factor.length);
        if (high_ranks.count == Factors::MOST)
            orthonormalize_high_ranks(high_ranks, stream);
    }
    orthonormalize_high_ranks(high_ranks, stream);
    if (longest == 0)
        return;
    Grid grid = block_each(matrices.count, stream, whole_warps(divide_up(longest, THREAD_ROWS), MOST_THREADS));
    launch(low_ranks_kernel, grid, stream, all, which, matrices, seed);
}

} // namespace ddprt
