// P Q' for all the matrices of a bucket, in one launch. With error feedback, an earlier launch subtracts this rank's
// own product from M, which gives the residual.
#include "entries.cuh"
#include "tiles.cuh"

namespace ddprt {
namespace {

constexpr int WARP_ROWS = 4;
constexpr int STEP_ROWS = BLOCK_WARPS * WARP_ROWS;
constexpr int TILE_ROWS = 4 * STEP_ROWS;

struct Tiler {
    static DDPRT_SHARED_CODE Tiling of(const ddprt_matrix &matrix) {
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

template <bool Subtract>
__global__ void __launch_bounds__(BLOCK, 2)
    reconstruct_kernel(float *out, const float *before, const float *m, const float *p, const float *q,
                       ddprt_matrices matrices) {
    for_each_tile<Tiler>(matrices, [&](const Tile &tile) {
        const ddprt_matrix &matrix = tile.matrix;
        if (matrix.rank == 0) {
            if (out != before)
                copy_plain(out + matrix.offset, Subtract ? before + matrix.offset : p + matrix.p_offset, tile);
            return;
        }

        bool aligned =
            is_aligned(out + matrix.offset) && is_aligned(m + matrix.offset) && is_aligned(q + matrix.q_offset);
        with_lanes(tile, aligned, [&](auto lane) {
#pragma unroll 1
            for (size_t row = tile.first_row + warp_index() * WARP_ROWS; row < tile.end_row; row += STEP_ROWS)
                expand_rows<Subtract, decltype(lane)>(out + matrix.offset, m + matrix.offset, p + matrix.p_offset,
                                                      q + matrix.q_offset, tile, row);
        });
    });
}

template <bool Subtract>
void expand(float *out, const float *before, const float *m, const float *p, const float *q, ddprt_matrices matrices,
            ddprt_stream *stream) {
    size_t tiles = count_tiles<Tiler>(matrices).tiles;
    if (tiles > 0)
        launch(reconstruct_kernel<Subtract>, block_each(tiles, stream), stream, out, before, m, p, q, matrices);
}

} // namespace

void reconstruct(float *buffer, float *residual, const float *before, const float *p, const float *q,
                 const float *own_q, ddprt_matrices matrices, ddprt_stream *stream) {
    if (residual)
        expand<true>(residual, before, buffer, p, own_q, matrices, stream);
    expand<false>(buffer, nullptr, buffer, p, q, matrices, stream);
}

} // namespace ddprt
