// Reductions and prefix sums within a warp or a block, in a fixed order. All its threads call them, and a block is
// whole warps. Whole arrays are sorted and scanned in cub.cu.
#pragma once

#include "access.cuh"

namespace ddprt {

constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr int MOST_WARPS = 32;

DDPRT_DEVICE int lane_index() {
    return (int)(threadIdx.x % WARP);
}

DDPRT_DEVICE int warp_index() {
    return (int)(threadIdx.x / WARP);
}

DDPRT_DEVICE int warp_count() {
    return (int)(blockDim.x / WARP);
}

struct Plus {
    template <class T> DDPRT_DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Least {
    template <class T> DDPRT_DEVICE T operator()(T a, T b) const {
        return lesser(a, b);
    }
};

struct Greatest {
    template <class T> DDPRT_DEVICE T operator()(T a, T b) const {
        return greater(a, b);
    }
};

// Every lane gets the result.
template <class T, class Combine = Plus> DDPRT_DEVICE T warp_reduce(T value, Combine combine = Combine()) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Sums each of N values over the warp, and gives lane i the sum of values[i % N]. At each step two lanes trade halves
// of their values, which takes a fifth of the shuffles of N reductions. N is a power of two up to 32.
template <int N, int Left = N> DDPRT_DEVICE float warp_sum_each(float (&values)[N]) {
    if constexpr (Left > 1) {
        constexpr int HALF = Left / 2;
        bool upper = lane_index() & HALF;
#pragma unroll
        for (int i = 0; i < HALF; i++) {
            float low = values[i], high = values[i + HALF];
            values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, HALF);
        }
        return warp_sum_each<N, HALF>(values);
    } else {
#pragma unroll
        for (int distance = N; distance < WARP; distance *= 2)
            values[0] += __shfl_xor_sync(ALL_LANES, values[0], distance);
        return values[0];
    }
}

// Every thread gets the result.
template <class T, class Combine = Plus> DDPRT_DEVICE T block_reduce(T value, Combine combine = Combine()) {
    __shared__ T of_warp[MOST_WARPS];
    value = warp_reduce(value, combine);
    if (lane_index() == 0)
        of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < warp_count(); warp++)
        value = combine(value, of_warp[warp]);
    __syncthreads(); // the next call writes of_warp
    return value;
}

template <class T> struct Scan {
    T before, total; // the sums over the earlier threads, and over all
};

template <class T> DDPRT_DEVICE Scan<T> block_scan(T value) {
    __shared__ T of_warp[MOST_WARPS];
    T through = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane_index() >= distance)
            through += earlier;
    }
    if (lane_index() == WARP - 1)
        of_warp[warp_index()] = through;
    __syncthreads();
    Scan<T> scan = {through - value, 0};
#pragma unroll 1
    for (int warp = 0; warp < warp_count(); warp++) {
        if (warp < warp_index())
            scan.before += of_warp[warp];
        scan.total += of_warp[warp];
    }
    __syncthreads(); // the next call writes of_warp
    return scan;
}

template <class T> DDPRT_DEVICE T block_sum_of(const T *values, size_t count) {
    T sum = 0;
    for (size_t i = threadIdx.x; i < count; i += blockDim.x)
        sum += values[i];
    return block_reduce(sum);
}

} // namespace ddprt
