// Data races, and the count of memory traffic.
#include "selftest.h"

namespace {

__global__ void pass_on(float *out, bool has_barrier) {
    __shared__ float held[64];
    held[threadIdx.x] = 1;
    if (has_barrier)
        __syncthreads();
    else
        __shfl_xor_sync(~0U, 0, 1);
    out[blockIdx.x * 64 + threadIdx.x] = held[threadIdx.x ^ 1];
}

// All threads read a value, and then the first changes it.
__global__ void read_then_write(unsigned *x, unsigned *out, bool has_barrier) {
    out[threadIdx.x] = *x;
    if (has_barrier)
        __syncthreads();
    else
        __shfl_xor_sync(~0U, 0, 1);
    if (threadIdx.x == 0)
        *x = 1;
}

__global__ void add_one(unsigned *x, bool is_atomic) {
    if (is_atomic)
        atomicAdd(x, 1U);
    else
        *x += 1;
}

__global__ void clear_and_count(unsigned *x) {
    if (blockIdx.x == 0)
        *x = 0;
    __syncthreads();
    atomicAdd(x, 1U);
}

__global__ void store_bytes(uint8_t *x, unsigned step, unsigned growth) {
    x[threadIdx.x * step] = uint8_t(threadIdx.x * growth);
}

__global__ void read_what_one_block_wrote(float *out, unsigned writer) {
    __shared__ float held[2];
    if (blockIdx.x == writer)
        held[threadIdx.x] = 1;
    __syncthreads();
    out[blockIdx.x] = held[threadIdx.x];
}

__global__ void add_neighbours(float *sums, const float *x) {
    sums[threadIdx.x] = x[threadIdx.x] + x[threadIdx.x ^ 1];
}

void expect_failure() {
    EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
}

} // namespace

CASE(refuses_a_shuffle_in_place_of_a_barrier) {
    static thread_local int host_value;
    volatile int &kept = host_value;
    kept = 7;
    float *out = fresh(128);
    OK(Launch{2, 64}(pass_on, out, true));
    EXPECT(download(out, 128) == Floats(128, 1) && kept == 7);
    OK(Launch{2, 64}(pass_on, out, false));
    expect_failure();
}

CASE(refuses_a_write_after_other_threads_reads) {
    unsigned *x = upload<unsigned>({0}), *out = fresh<unsigned>(32);
    OK(Launch{1, 32}(read_then_write, x, out, true));
    OK(cudaDeviceSynchronize());
    OK(Launch{1, 32}(read_then_write, x, out, false));
    expect_failure();
}

CASE(refuses_a_race_between_blocks) {
    unsigned *x = upload<unsigned>({0});
    OK(Launch{2, 1}(add_one, x, true));
    OK(Launch{1, 1}(add_one, x, false));
    EXPECT(download(x, 1)[0] == 3);
    OK(Launch{2, 1}(add_one, x, false));
    expect_failure();
}

CASE(refuses_an_atomic_beside_a_plain_write) {
    unsigned *x = fresh<unsigned>(1);
    OK(Launch{1, 1}(clear_and_count, x));
    OK(cudaDeviceSynchronize());
    OK(Launch{2, 1}(clear_and_count, x));
    expect_failure();
}

CASE(refuses_stores_of_different_values) {
    auto *x = fresh<uint8_t>(4);
    OK(Launch{1, 4}(store_bytes, x, 1, 1));
    OK(Launch{1, 4}(store_bytes, x, 0, 0));
    OK(cudaDeviceSynchronize());
    OK(Launch{1, 4}(store_bytes, x, 0, 1));
    expect_failure();
}

CASE(refuses_unwritten_shared_memory) {
    float *out = fresh(2);
    OK(Launch{1, 1}(read_what_one_block_wrote, out, 0));
    OK(cudaDeviceSynchronize());
    OK(Launch{2, 1}(read_what_one_block_wrote, out, is_reverse_order() ? 1 : 0));
    expect_failure();
}

CASE(counts_traffic) {
    float *x = fresh(64), *sums = fresh(64);
    OK(cudaMemset(x, 0, 256));
    OK(Launch{1, 64}(add_neighbours, sums, x));
    OK(cudaMemcpy(x, sums, 256, cudaMemcpyDeviceToDevice));
    OK(cudaDeviceSynchronize());
    EXPECT(ddprt_emulation_traffic() == (1 + 2 + 2) * 256);
}
