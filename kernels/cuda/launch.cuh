// The host's side of a kernel: grid sizes, scratch memory, the choice of a type, and the launch.
#pragma once

#include "element.h"
#include "queue.h"

#define DDPRT_DEVICE __device__ __forceinline__
#define DDPRT_SHARED_CODE __host__ __device__ __forceinline__

namespace ddprt {

constexpr int WARP = 32;
constexpr int BLOCK = 256;
constexpr int BLOCK_WARPS = BLOCK / WARP;
constexpr int THREADS_PER_MULTIPROCESSOR = 2048;

template <class T> DDPRT_SHARED_CODE constexpr T lesser(T a, T b) {
    return b < a ? b : a;
}

template <class T> DDPRT_SHARED_CODE constexpr T greater(T a, T b) {
    return b > a ? b : a;
}

DDPRT_SHARED_CODE size_t divide_up(size_t count, size_t unit) {
    return (count + unit - 1) / unit;
}

DDPRT_SHARED_CODE size_t round_up(size_t count, size_t unit) {
    return divide_up(count, unit) * unit;
}

DDPRT_SHARED_CODE bool is_aligned(const void *pointer, size_t nbytes = 16) {
    return (uintptr_t)pointer % nbytes == 0;
}

inline ddprt_cuda_queue *queue_of(ddprt_stream *stream) {
    return (ddprt_cuda_queue *)stream->native;
}

// As many blocks as the device can hold at once.
inline size_t full_grid(ddprt_stream *stream, int threads = BLOCK) {
    return (size_t)queue_of(stream)->multiprocessors * (THREADS_PER_MULTIPROCESSOR / threads);
}

struct Grid {
    size_t blocks;
    int threads = BLOCK;
};

// For a kernel whose blocks stride over `tasks`.
inline Grid block_each(size_t tasks, ddprt_stream *stream, int threads = BLOCK) {
    return {greater<size_t>(1, lesser(tasks, full_grid(stream, threads))), threads};
}

// For a kernel whose threads stride over `tasks`, and whose blocks each have a cost or a partial result of their own.
inline Grid one_wave(size_t tasks, ddprt_stream *stream) {
    return block_each(divide_up(tasks, BLOCK), stream);
}

// For any other whose threads stride over `tasks`. Its blocks are short, because a stream of higher priority gets a
// multiprocessor only when a block ends.
inline Grid thread_each(size_t tasks, ddprt_stream *stream) {
    constexpr size_t TASKS_PER_BLOCK = 4 * BLOCK, MOST_BLOCKS = 1 << 22;
    return {greater(one_wave(tasks, stream).blocks, lesser(divide_up(tasks, TASKS_PER_BLOCK), MOST_BLOCKS))};
}

// Whole warps, enough for `wanted` threads, up to `most`.
inline int whole_warps(size_t wanted, int most = BLOCK) {
    return (int)lesser<size_t>(round_up(greater<size_t>(wanted, 1), WARP), most);
}

// Consecutive runs of an array, one for each block, for kernels that must keep its order.
struct Segments {
    size_t count, length;
};

inline Segments segments_of(size_t length, size_t step, size_t most) {
    size_t each = round_up(divide_up(length, greater<size_t>(most, 1)), step);
    return {divide_up(length, each), each};
}

template <class T> T *scratch_of(size_t count, ddprt_stream *stream) {
    return (T *)stream->scratch(stream, count * sizeof(T));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, ddprt_stream *stream, Arguments... arguments) {
    ddprt_cuda_queue *queue = queue_of(stream);
    // After a failed launch, the next kernel would read uninitialised scratch memory as positions.
    if (queue->failure != cudaSuccess)
        return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)grid.blocks);
    config.blockDim = dim3((unsigned)grid.threads);
    config.stream = queue->stream;
    queue->failure = cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...);
}

// These call `use` with a value of the type that a run-time argument names.

template <class Use> void with_arithmetic_type(ddprt_dtype dtype, Use use) {
    switch (dtype) {
    case DDPRT_F32: return use(float());
    case DDPRT_I32: return use(int32_t());
    case DDPRT_I64: return use(int64_t());
    default: return use(uint8_t());
    }
}

template <ddprt_dtype Dtype, class T> struct Stored {
    static constexpr ddprt_dtype dtype = Dtype;
    using type = T;
};

template <class Use> void with_stored_type(ddprt_dtype dtype, Use use) {
    switch (dtype) {
    case DDPRT_F32: return use(Stored<DDPRT_F32, float>());
    case DDPRT_F16: return use(Stored<DDPRT_F16, uint16_t>());
    case DDPRT_BF16: return use(Stored<DDPRT_BF16, uint16_t>());
    case DDPRT_I32: return use(Stored<DDPRT_I32, int32_t>());
    case DDPRT_I64: return use(Stored<DDPRT_I64, int64_t>());
    case DDPRT_U8: return use(Stored<DDPRT_U8, uint8_t>());
    case DDPRT_F64: return use(Stored<DDPRT_F64, double>());
    }
}

template <class Use> void with_element_type(size_t nbytes, Use use) {
    switch (nbytes) {
    case 1: return use(uint8_t());
    case 2: return use(uint16_t());
    case 4: return use(uint32_t());
    default: return use(uint64_t());
    }
}

// For copies, which may move several elements as one word.
template <class Use> void with_word_type(size_t nbytes, Use use) {
    if (nbytes == 16)
        use(uint4());
    else
        with_element_type(nbytes, use);
}

} // namespace ddprt
