// Copies between layouts, and between dtypes.
#include "access.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

struct Offsets {
    int64_t dst, src;
};

DDPRT_DEVICE Offsets offsets_of(size_t index, const ddprt_strided &layout) {
    Offsets at = {0, 0};
#pragma unroll
    for (int dim = DDPRT_MAX_DIMS - 1; dim > 0; dim--)
        if (dim < layout.ndim) {
            size_t rest = index / layout.sizes[dim];
            int64_t along = (int64_t)(index - rest * layout.sizes[dim]);
            at.dst += along * layout.dst_strides[dim];
            at.src += along * layout.src_strides[dim];
            index = rest;
        }
    return {at.dst + (int64_t)index * layout.dst_strides[0], at.src + (int64_t)index * layout.src_strides[0]};
}

template <class T> __global__ void copy_kernel(T *dst, const T *src, ddprt_strided layout, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        Offsets at = offsets_of(i, layout);
        dst[at.dst] = src[at.src];
    }
}

// Two dimensions: the source is contiguous along the columns, and the destination along the rows.
struct Plane {
    size_t rows, columns;
    int64_t src_row_stride, dst_column_stride;
};

// Goes through shared memory, so that a warp both reads and writes neighbours. `planes` has the other dimensions.
template <class T>
__global__ void transpose_kernel(T *dst, const T *src, Plane plane, ddprt_strided planes, size_t tiles) {
    constexpr int PITCH = WARP + 1; // puts a column's values in different banks
    __shared__ T held[WARP * PITCH];
    size_t across = divide_up(plane.columns, WARP), down = divide_up(plane.rows, WARP);
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (size_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        size_t column = tile % across * WARP, row = tile / across % down * WARP;
        Offsets at = offsets_of(tile / across / down, planes);
        for (int i = warp; i < WARP; i += BLOCK_WARPS)
            if (row + i < plane.rows && column + lane < plane.columns)
                held[i * PITCH + lane] =
                    src[at.src + (int64_t)(row + i) * plane.src_row_stride + (int64_t)column + lane];
        __syncthreads();
        for (int i = warp; i < WARP; i += BLOCK_WARPS)
            if (column + i < plane.columns && row + lane < plane.rows)
                dst[at.dst + (int64_t)(column + i) * plane.dst_column_stride + (int64_t)row + lane] =
                    held[lane * PITCH + i];
        __syncthreads();
    }
}

size_t count_of(const ddprt_strided &layout) {
    size_t count = 1;
    for (int dim = 0; dim < layout.ndim; dim++)
        count *= layout.sizes[dim];
    return count;
}

// A contiguous dimension long enough to be worth a tile, or -1.
int contiguous_dim(const ddprt_strided &layout, const int64_t *strides) {
    for (int dim = layout.ndim - 1; dim >= 0; dim--)
        if (strides[dim] == 1 && layout.sizes[dim] >= WARP / 4)
            return dim;
    return -1;
}

void transpose(void *dst, const void *src, size_t element_nbytes, ddprt_strided layout, int row_dim, int column_dim,
               ddprt_stream *stream) {
    Plane plane = {(size_t)layout.sizes[row_dim], (size_t)layout.sizes[column_dim], layout.src_strides[row_dim],
                   layout.dst_strides[column_dim]};
    layout.sizes[row_dim] = layout.sizes[column_dim] = 1;
    size_t tiles = count_of(layout) * divide_up(plane.rows, WARP) * divide_up(plane.columns, WARP);
    with_element_type(element_nbytes, [&](auto type) {
        launch(transpose_kernel<decltype(type)>, block_each(tiles, stream), stream, dst, src, plane, layout, tiles);
    });
}

// Makes each two neighbours of the last dimension one element, if both arrays allow it.
bool pair_up(ddprt_strided &layout, const void *dst, const void *src, size_t pair_nbytes) {
    int last = layout.ndim - 1;
    bool possible = layout.dst_strides[last] == 1 && layout.src_strides[last] == 1 && layout.sizes[last] % 2 == 0 &&
                    is_aligned(dst, pair_nbytes) && is_aligned(src, pair_nbytes);
    for (int dim = 0; dim < last; dim++)
        possible = possible && layout.dst_strides[dim] % 2 == 0 && layout.src_strides[dim] % 2 == 0;
    if (!possible)
        return false;
    layout.sizes[last] /= 2;
    for (int dim = 0; dim < last; dim++) {
        layout.dst_strides[dim] /= 2;
        layout.src_strides[dim] /= 2;
    }
    return true;
}

constexpr int CONVERTED_AT_ONCE = 4;

template <class To, class From>
__global__ void convert_kernel(typename To::type *dst, const typename From::type *src, Span<CONVERTED_AT_ONCE> span) {
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<typename From::type, N> in = load_anywhere<N>(src + i);
        Values<typename To::type, N> out;
#pragma unroll
        for (int e = 0; e < N; e++)
            if constexpr (To::dtype == From::dtype)
                out.at[e] = in.at[e];
            else
                ddprt_store_number(out.at, To::dtype, e, ddprt_load_number(in.at, From::dtype, e));
        store(dst + i, out);
    });
}

} // namespace

void copy_strided(void *dst, const void *src, size_t element_nbytes, const ddprt_strided *given, ddprt_stream *stream) {
    ddprt_strided layout = given->ndim > 0 ? *given : ddprt_strided{1, {1}, {1}, {1}};
    int row_dim = contiguous_dim(layout, layout.dst_strides), column_dim = contiguous_dim(layout, layout.src_strides);
    if (row_dim >= 0 && column_dim >= 0 && row_dim != column_dim)
        return transpose(dst, src, element_nbytes, layout, row_dim, column_dim, stream);
    while (element_nbytes < 16 && pair_up(layout, dst, src, 2 * element_nbytes))
        element_nbytes *= 2;
    size_t count = count_of(layout);
    with_word_type(element_nbytes, [&](auto type) {
        launch(copy_kernel<decltype(type)>, thread_each(count, stream), stream, dst, src, layout, count);
    });
}

void convert(void *dst, ddprt_dtype dst_dtype, const void *src, ddprt_dtype src_dtype, size_t count,
             ddprt_stream *stream) {
    with_stored_type(dst_dtype, [&](auto to) {
        using To = decltype(to);
        with_stored_type(src_dtype, [&](auto from) {
            using From = decltype(from);
            auto span = span_of<CONVERTED_AT_ONCE>(count, (typename To::type *)dst);
            launch(convert_kernel<To, From>, span.grid(stream), stream, dst, src, span);
        });
    });
}

} // namespace ddprt
