// Memory, devices and the switches.
#include <thread>

#include "selftest.h"

namespace {

__global__ void copy_four(float *to, const float *from) {
    *reinterpret_cast<float4 *>(to) = *reinterpret_cast<const float4 *>(from);
}

__global__ void overrun_shared(float *out) {
    __shared__ float held[32];
    held[threadIdx.x] = 1;
    *out = held[threadIdx.x / 2];
}

template <class Kernel, class... Arguments> cudaError_t outcome(Kernel kernel, Arguments... arguments) {
    OK(Launch{1, 1}(kernel, arguments...));
    return cudaDeviceSynchronize();
}

} // namespace

CASE(poisons_fresh_memory) {
    float *data = fresh(1000);
    EXPECT(uintptr_t(data) % 256 == 0);
    for (float value : download(data, 1000))
        EXPECT(isnan(value));
}

CASE(faults_when_the_host_reads_device_memory) {
    volatile float *data = upload({1});
    EXPECT(*data == 1);
}

CASE(refuses_a_store_past_the_end) {
    float *data = fresh(3);
    OK(outcome(set_value, data + 2, 1));
    EXPECT(outcome(set_value, data + 3, 1) == cudaErrorIllegalAddress);
}

CASE(refuses_a_wide_load_across_the_end) {
    EXPECT(outcome(copy_four, fresh(4), fresh(7) + 4) == cudaErrorIllegalAddress);
}

CASE(refuses_a_load_before_the_start) {
    EXPECT(outcome(copy_value, fresh(1), fresh(1) - 1) == cudaErrorIllegalAddress);
}

CASE(refuses_freed_memory) {
    float *data = fresh(1);
    OK(outcome(set_value, data, 1));
    OK(cudaFree(data));
    EXPECT(cudaFree(data) == cudaErrorInvalidValue);
    EXPECT(outcome(copy_value, fresh(1), data) == cudaErrorIllegalAddress);
}

CASE(refuses_a_host_pointer_in_a_kernel) {
    Floats on_host(1);
    OK(outcome(set_value, pinned_float(0), 1));
    EXPECT(outcome(set_value, on_host.data(), 1) == cudaErrorIllegalAddress);
}

CASE(refuses_memory_of_another_gpu) {
    float *data = fresh(1);
    OK(cudaSetDevice(1));
    EXPECT(outcome(set_value, data, 1) == cudaErrorIllegalAddress);
}

CASE(refuses_a_shared_index_past_the_end) {
    OK(Launch{1, 33}(overrun_shared, fresh(1)));
    EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
}

CASE(refuses_a_misaligned_load) {
    OK(outcome(copy_four, fresh(4), fresh(8) + 4));
    EXPECT(outcome(copy_four, fresh(4), fresh(8) + 2) == cudaErrorMisalignedAddress);
}

CASE(refuses_a_misaligned_store) {
    EXPECT(outcome(copy_four, fresh(8) + 1, fresh(4)) == cudaErrorMisalignedAddress);
}

CASE(refuses_bad_copies) {
    float *data = fresh(4), on_host[8];
    EXPECT(cudaMemcpy(data, on_host, 4, cudaMemcpyDeviceToHost) == cudaErrorInvalidMemcpyDirection);
    EXPECT(cudaMemcpy(data, pinned_float(0), 4, cudaMemcpyDeviceToDevice) == cudaErrorInvalidMemcpyDirection);
    EXPECT(cudaMemcpy(on_host, data, 17, cudaMemcpyDeviceToHost) == cudaErrorInvalidValue);
    EXPECT(cudaMemcpy(data + 1, data, 8, cudaMemcpyDeviceToDevice) == cudaErrorInvalidValue);
    EXPECT(cudaMemset(data, 0, 17) == cudaErrorInvalidValue && cudaMemset(on_host, 0, 4) == cudaErrorInvalidValue);
    OK(cudaMemset(data, 0, 16));
    OK(cudaMemcpy(on_host, data, 16, cudaMemcpyDefault));
    EXPECT(on_host[3] == 0);
}

CASE(runs_out_of_memory) {
    char *first = fresh<char>(700 << 10), *second;
    size_t left, total;
    OK(cudaMemGetInfo(&left, &total));
    EXPECT(left == 324 << 10 && total == 1 << 20);
    EXPECT(cudaMalloc(&second, left + 1) == cudaErrorMemoryAllocation);
    OK(cudaFree(first));
    OK(cudaMalloc(&second, total));
}

CASE(has_no_gpu) {
    int count, version;
    EXPECT(cudaGetDeviceCount(&count) == cudaErrorNoDevice);
    EXPECT(cudaDriverGetVersion(&version) == cudaSuccess && version == CUDART_VERSION);
}

CASE(has_no_driver) {
    int count, version;
    EXPECT(cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver);
    EXPECT(cudaDriverGetVersion(&version) == cudaSuccess && version == 0);
}

CASE(has_eight_emulated_gpus) {
    cudaDeviceProp properties;
    OK(cudaGetDeviceProperties(&properties, 7));
    EXPECT(strstr(properties.name, "Emulated") && cudaSetDevice(8) == cudaErrorInvalidDevice);
}

CASE(keeps_a_device_for_each_thread) {
    OK(cudaSetDevice(2));
    Launch launch = {1, 1, new_stream()};
    float *data = fresh(1);
    std::thread([&] {
        EXPECT(launch(set_value, data, 1) == cudaErrorInvalidResourceHandle);
        OK(cudaSetDevice(2));
        OK(launch(set_value, data, 2));
    }).join();
    OK(cudaGetLastError());
    EXPECT(download(data, 1, launch.stream) == Floats{2});
}

CASE(counts_calls) {
    float *data = fresh(1);
    for (int i = 0; i < 3; i++)
        OK(Launch{1, 1}(set_value, data, 1));
    while (cudaStreamQuery(nullptr) == cudaErrorNotReady) {
    }
    EXPECT(ddprt_emulation_count("host_waits") == 0);
    download(data, 1);
    OK(cudaStreamSynchronize(nullptr));
    EXPECT(ddprt_emulation_count("launches") == 3 && ddprt_emulation_count("mallocs") == 1);
    EXPECT(ddprt_emulation_count("host_waits") == 2 && ddprt_emulation_count("nonsense") == -1);
}
