// Threads, barriers, warps and launches.
#include "selftest.h"

namespace {

constexpr unsigned all = ~0U;

template <int Threads>
__global__ void __launch_bounds__(Threads, 2) sum(unsigned *total, const uint4 *x, size_t count) {
    __shared__ unsigned of_warp[Threads / 32];
    unsigned mine = 0;
    for (size_t i = size_t(blockIdx.x) * Threads + threadIdx.x; i < count; i += size_t(gridDim.x) * Threads) {
        uint4 four = x[i];
        mine += four.x + four.y + four.z + four.w;
    }
    for (int distance = 16; distance; distance /= 2)
        mine += __shfl_xor_sync(all, mine, distance);
    if (threadIdx.x % 32 == 0)
        of_warp[threadIdx.x / 32] = mine;
    __syncthreads();
    if (threadIdx.x < Threads / 32)
        atomicAdd(total, of_warp[threadIdx.x]);
}

__global__ void exchange(int *out) {
    int lane = int(threadIdx.x % 32), *mine = out + threadIdx.x * 5;
    mine[0] = __shfl_up_sync(all, lane, 3);
    mine[1] = int(__shfl_xor_sync(all, lane + 0.5, 6) * 2);
    mine[2] = int(__ballot_sync(all, lane % 4 == 1));
    mine[3] = lane < 16 ? __shfl_xor_sync(0xffff, lane, 2) : __shfl_xor_sync(0xffff0000, lane, 16);
    mine[4] = __syncthreads_or(threadIdx.x == 63) + 2 * __syncthreads_or(threadIdx.x == 64);
}

__global__ void note_order(unsigned *log) {
    unsigned block = blockIdx.x + gridDim.x * blockIdx.y, thread = threadIdx.x + blockDim.x * threadIdx.z;
    log[1 + atomicAdd(log, 1)] = block * 10 + thread;
}

__global__ void return_before_barrier() {
    if (threadIdx.x != 37)
        __syncthreads();
}

__global__ void split_barrier() {
    if (threadIdx.x < 32) // NOLINT(bugprone-branch-clone): two different barriers are the point
        __syncthreads();
    else
        __syncthreads();
}

__global__ void shuffle_among(unsigned lanes, unsigned mask) {
    if (threadIdx.x < lanes)
        __shfl_xor_sync(mask, 1, 1);
    __syncthreads();
}

__global__ void nothing() {}

std::vector<unsigned> order_of_one_launch() {
    unsigned *log = upload(std::vector<unsigned>(5));
    OK(Launch{{1, 2}, {1, 1, 2}}(note_order, log));
    return download(log + 1, 4);
}

} // namespace

CASE(sums_a_million_values) {
    std::vector<unsigned> values(1 << 20);
    for (unsigned i = 0; i < values.size(); i++)
        values[i] = i % 1024;
    auto *x = reinterpret_cast<uint4 *>(upload(values));
    unsigned *total = upload<unsigned>({0, 0});
    OK(Launch{1024, 256}(sum<256>, total, x, values.size() / 4));
    OK(Launch{3, 1024}(sum<1024>, total + 1, x, values.size() / 4));
    EXPECT(download(total, 2) == std::vector<unsigned>(2, 1024 * 1023 * 512));
}

CASE(shuffles_and_votes) {
    int *out = fresh<int>(320);
    OK(Launch{1, 64}(exchange, out));
    EXPECT(download(out + 5, 5) == std::vector<int>{1, 15, 0x22222222, 3, 1});
    // Lane 29 of the second warp, whose last shuffle reads a lane outside its mask.
    EXPECT(download(out + 305, 5) == std::vector<int>{26, 55, 0x22222222, -1, 1});
}

CASE(follows_the_order_switch) {
    using Log = std::vector<unsigned>;
    EXPECT(order_of_one_launch() == (is_reverse_order() ? Log{11, 10, 1, 0} : Log{0, 1, 10, 11}));
}

CASE(alternates_by_default) {
    EXPECT(order_of_one_launch() == std::vector<unsigned>{0, 1, 11, 10});
    EXPECT(order_of_one_launch() == std::vector<unsigned>{11, 10, 1, 0});
}

CASE(refuses_a_skipped_barrier) {
    OK(Launch{1, 64}(return_before_barrier));
    EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
    float *data;
    EXPECT(cudaGetLastError() == cudaErrorLaunchFailure && cudaMalloc(&data, 4) == cudaErrorLaunchFailure);
}

CASE(refuses_a_split_barrier) {
    OK(Launch{1, 64}(split_barrier));
    EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
}

CASE(refuses_a_skipped_shuffle) {
    OK(Launch{1, 32}(shuffle_among, 20, 0xfffff));
    OK(cudaDeviceSynchronize());
    OK(Launch{1, 32}(shuffle_among, 20, all));
    EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
}

CASE(refuses_a_lane_outside_its_mask) {
    OK(Launch{1, 32}(shuffle_among, 32, 0xffff));
    EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
}

CASE(refuses_bad_launch_sizes) {
    for (Launch launch :
         {Launch{0, 32}, {1, 0}, {1, 1025}, {1, {64, 32}}, {1, {1, 1, 65}}, {{1, 65536}, 1}, {1U << 31, 1}})
        EXPECT(launch(nothing) == cudaErrorInvalidConfiguration);
    EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
    OK(cudaGetLastError());
    OK(Launch{1, 1024}(nothing));
    OK(cudaDeviceSynchronize());
}

CASE(enforces_launch_bounds) {
    EXPECT(Launch{1, 257}(sum<256>, nullptr, nullptr, 0) == cudaErrorInvalidValue);
    EXPECT(Launch{1, 64}(sum<32>, nullptr, nullptr, 0) == cudaErrorInvalidValue);
}
