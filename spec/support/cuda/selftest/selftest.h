// Each case runs in a process of its own, because a failed kernel fails the device for good.
#ifndef EMULATED_SELFTEST_H
#define EMULATED_SELFTEST_H

#include <cuda_runtime.h>

#include <functional>
#include <vector>

bool add_case(const char *name, void (*body)());
void expect(bool holds, const char *condition, const char *file, int line);
// Runs body(0), ... in that many processes, and expects each to pass. Call it before any use of CUDA.
void in_processes(int count, const std::function<void(int)> &body);
bool is_reverse_order();

#define CASE(name)                                                                                                     \
    static void case_##name();                                                                                         \
    static const bool added_##name = add_case(#name, case_##name);                                                     \
    static void case_##name()
#define EXPECT(...) expect(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) EXPECT((__VA_ARGS__) == 0)

using Floats = std::vector<float>;

template <class T = float> T *fresh(size_t count) {
    T *data;
    OK(cudaMalloc(&data, count * sizeof(T)));
    return data;
}

template <class T = float> T *upload(const std::vector<T> &values) {
    T *data = fresh<T>(values.size());
    OK(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    OK(cudaStreamSynchronize(nullptr));
    return data;
}

template <class T> std::vector<T> download(const T *data, size_t count, cudaStream_t stream = nullptr) {
    std::vector<T> values(count);
    OK(cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
    return values;
}

inline float *pinned_float(float value) {
    float *data;
    OK(cudaHostAlloc(&data, sizeof value, cudaHostAllocMapped));
    *data = value;
    return data;
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    OK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1));
    return stream;
}

struct Launch {
    dim3 grid, block;
    cudaStream_t stream = nullptr;

    template <class Kernel, class... Arguments> cudaError_t operator()(Kernel kernel, Arguments... arguments) const {
        cudaLaunchConfig_t config = {grid, block, 0, stream, nullptr, 0};
        return cudaLaunchKernelEx(&config, kernel, arguments...);
    }
};

__global__ void set_value(float *to, float value);
__global__ void copy_value(float *to, const float *from);

#endif
