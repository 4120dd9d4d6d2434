// P Q' for all the matrices of a bucket. With error feedback, this rank's own product is first subtracted from M, which
// gives the residual. Low ranks take one launch for both, and high ranks one for each. None of it goes to cuBLAS, since
// ranks with unlike GPUs must get the same bits.
#include "blas_products.cuh"
#include "entries.cuh"
#include "tiles.cuh"

namespace ddprt {
namespace {

constexpr int WARP_ROWS = 4;
constexpr int STEP_ROWS = BLOCK_WARPS * WARP_ROWS;
constexpr int TILE_ROWS = 4 * STEP_ROWS;

struct Tiler {
    static DDPRT_SHARED_CODE Tiling of(const ddprt_matrix &matrix) {
        if (has_high_rank(matrix))
            return {};
        return matrix.rank > 0 ? tiling_of(matrix, TILE_ROWS, STRIP) : plain_tiling(matrix);
    }
};

// Computes the warp's rows of a tile, from `row` on. All the pointers are to the start of this matrix's part.
template <bool Subtract, class L>
DDPRT_DEVICE void expand_rows(float *out, const float *m, const float *p, const float *q, const Tile &tile,
                              size_t row) {
    const ddprt_matrix &matrix = tile.matrix;
    size_t column = tile.first_column;
    out += row * matrix.columns + column;
    Patch patch(tile, row, column);
    Quad old[WARP_ROWS] = {}, sums[WARP_ROWS] = {};
    if constexpr (Subtract)
        L::read_rows(old, m + row * matrix.columns + column, matrix.columns, patch);
    int rows = count_before(tile.end_row, row, WARP_ROWS), columns = patch.columns;
    p += row;
    q += column;
#pragma unroll 1
    for (int64_t j = 0; j < matrix.rank; j++, p += matrix.rows, q += matrix.columns) {
        Quad right = L::read(q, columns);
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            float left = r < rows ? p[r] : 0;
#pragma unroll
            for (int e = 0; e < LANE_COLUMNS; e++)
                sums[r].at[e] = fmaf(left, right.at[e], sums[r].at[e]);
        }
    }
    if constexpr (Subtract) {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
#pragma unroll
            for (int e = 0; e < LANE_COLUMNS; e++)
                sums[r].at[e] = old[r].at[e] - sums[r].at[e];
    }
    L::write_rows(out, matrix.columns, patch, sums);
}

struct Reconstruction {
    float *buffer, *residual;
    const float *before, *p, *q, *own_q;
};

// A lane overwrites only the values of M that it has read itself.
__global__ void __launch_bounds__(BLOCK, 2) reconstruct_kernel(Reconstruction job, ddprt_matrices matrices) {
    for_each_tile<Tiler>(matrices, [&](const Tile &tile) {
        const ddprt_matrix &matrix = tile.matrix;
        float *m = job.buffer + matrix.offset;
        const float *p = job.p + matrix.p_offset;
        if (matrix.rank == 0) {
            if (job.residual && job.residual != job.before)
                copy_plain(job.residual + matrix.offset, job.before + matrix.offset, tile);
            return copy_plain(m, p, tile);
        }

        bool aligned =
            is_aligned(m) && is_aligned(job.q + matrix.q_offset) &&
            (!job.residual || (is_aligned(job.residual + matrix.offset) && is_aligned(job.own_q + matrix.q_offset)));
        with_lanes(tile, aligned, [&](auto lane) {
            using L = decltype(lane);
#pragma unroll 1
            for (size_t row = tile.first_row + warp_index() * WARP_ROWS; row < tile.end_row; row += STEP_ROWS) {
                if (job.residual)
                    expand_rows<true, L>(job.residual + matrix.offset, m, p, job.own_q + matrix.q_offset, tile, row);
                expand_rows<false, L>(m, m, p, job.q + matrix.q_offset, tile, row);
            }
        });
    });
}

// At a high rank a thread keeps 8 x 8 sums of a square tile, as four squares of 4 x 4, and the factors go through
// shared memory DEPTH columns at a time.
constexpr int SIDE = 128, HALF = SIDE / 2, DEPTH = 16, THREADS_ACROSS = HALF / 4;
static_assert(THREADS_ACROSS * THREADS_ACROSS == BLOCK);

struct SquareTiler {
    static DDPRT_SHARED_CODE Tiling of(const ddprt_matrix &matrix) {
        return has_high_rank(matrix) ? tiling_of(matrix, SIDE, SIDE) : Tiling{};
    }
};

// Copies SIDE entries of DEPTH columns, from `first`, with zeros beyond the factor's edges.
DDPRT_DEVICE void stage(float *staged, const float *columns, size_t length, size_t first, int count) {
    size_t at = first + threadIdx.x % SIDE;
#pragma unroll
    for (int j = threadIdx.x / SIDE, turn = 0; turn < DEPTH * SIDE / BLOCK; j += BLOCK / SIDE, turn++)
        staged[j * SIDE + threadIdx.x % SIDE] = j < count && at < length ? columns[j * length + at] : 0;
}

template <bool Subtract>
__global__ void __launch_bounds__(BLOCK, 2)
    squares_kernel(float *out, const float *m, const float *p, const float *q, ddprt_matrices matrices) {
    __shared__ float4 staged[2][DEPTH * SIDE / 4];
    float *left = (float *)staged[0], *right = (float *)staged[1];
    int top = threadIdx.x / THREADS_ACROSS * 4, first = threadIdx.x % THREADS_ACROSS * 4;
    for_each_tile<SquareTiler>(matrices, [&](const Tile &tile) {
        const ddprt_matrix &matrix = tile.matrix;
        Quad sums[8][2] = {};
#pragma unroll 1
        for (int done = 0; done < matrix.rank; done += DEPTH) {
            int count = count_before(matrix.rank, done, DEPTH);
            stage(left, p + matrix.p_offset + done * matrix.rows, matrix.rows, tile.first_row, count);
            stage(right, q + matrix.q_offset + done * matrix.columns, matrix.columns, tile.first_column, count);
            __syncthreads();
#pragma unroll 2
            for (int j = 0; j < count; j++) {
                Quad a[2] = {load<4>(left + j * SIDE + top), load<4>(left + j * SIDE + HALF + top)};
                Quad b[2] = {load<4>(right + j * SIDE + first), load<4>(right + j * SIDE + HALF + first)};
#pragma unroll
                for (int r = 0; r < 8; r++)
#pragma unroll
                    for (int c = 0; c < 8; c++)
                        sums[r][c / 4].at[c % 4] =
                            fmaf(a[r / 4].at[r % 4], b[c / 4].at[c % 4], sums[r][c / 4].at[c % 4]);
            }
            __syncthreads();
        }
#pragma unroll
        for (int r = 0; r < 8; r++) {
            size_t start = (tile.first_row + r / 4 * HALF + top + r % 4) * matrix.columns;
            size_t end = lesser<size_t>(start + matrix.columns, matrix.count);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                size_t at = start + tile.first_column + half * HALF + first;
                if constexpr (Subtract) {
                    Quad old = load_before<4>(m + matrix.offset, at, end);
#pragma unroll
                    for (int e = 0; e < 4; e++)
                        sums[r][half].at[e] = old.at[e] - sums[r][half].at[e];
                }
                store_before(out + matrix.offset, at, end, sums[r][half]);
            }
        }
    });
}

} // namespace

void reconstruct(float *buffer, float *residual, const float *before, const float *p, const float *q,
                 const float *own_q, ddprt_matrices matrices, ddprt_stream *stream) {
    if (size_t tiles = count_tiles<SquareTiler>(matrices).tiles) {
        if (residual)
            launch(squares_kernel<true>, block_each(tiles, stream), stream, residual, buffer, p, own_q, matrices);
        launch(squares_kernel<false>, block_each(tiles, stream), stream, buffer, buffer, p, q, matrices);
    }
    if (size_t tiles = count_tiles<Tiler>(matrices).tiles)
        launch(reconstruct_kernel, block_each(tiles, stream), stream,
               Reconstruction{buffer, residual, before, p, q, own_q}, matrices);
}

} // namespace ddprt
