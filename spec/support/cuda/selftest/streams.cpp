// When queued work runs.
#include <thread>
#include <unistd.h>

#include "selftest.h"

namespace {

cudaEvent_t new_event() {
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

// Whether a read on one stream saw a write that was queued, earlier or later, on another.
bool sees_write(bool is_write_first, bool is_ordered) {
    Launch writer = {1, 1, new_stream()}, reader = {1, 1, new_stream()};
    float *value = pinned_float(0), *seen = pinned_float(-1);
    auto write = [&] { OK(writer(set_value, value, 1)); };
    auto read = [&] { OK(reader(copy_value, seen, value)); };
    is_write_first ? write() : read();
    if (is_ordered) {
        cudaEvent_t event = new_event();
        OK(cudaEventRecord(event, is_write_first ? writer.stream : reader.stream));
        OK(cudaStreamWaitEvent(is_write_first ? reader.stream : writer.stream, event));
        OK(cudaEventDestroy(event));
    }
    is_write_first ? read() : write();
    OK(cudaStreamSynchronize(reader.stream));
    OK(cudaDeviceSynchronize());
    EXPECT(*value == 1 && *seen >= 0);
    return *seen == 1;
}

__global__ void count_up(float *total) {
    __shared__ float held[64];
    held[threadIdx.x] = *total + 1;
    __syncthreads();
    *total = held[63 - threadIdx.x];
}

} // namespace

CASE(runs_work_late) {
    Launch launch = {1, 1, new_stream()};
    float *value = pinned_float(0);
    cudaEvent_t event = new_event();
    OK(cudaEventQuery(event));
    OK(launch(set_value, value, 1));
    OK(cudaEventRecord(event, launch.stream));
    OK(launch(set_value, value, 2));
    usleep(50000);
    EXPECT(cudaEventQuery(event) == cudaErrorNotReady && *value == 0);
    EXPECT(cudaEventQuery(event) == cudaSuccess && *value == 1);
    EXPECT(cudaStreamQuery(launch.stream) == cudaErrorNotReady);
    EXPECT(cudaStreamQuery(launch.stream) == cudaSuccess && *value == 2);
}

CASE(shows_a_missing_event_wait) {
    EXPECT(sees_write(true, true) && !sees_write(false, true));
    EXPECT(sees_write(true, false) == is_reverse_order() && sees_write(false, false) == is_reverse_order());
}

CASE(shows_unordered_streams_both_ways) {
    EXPECT(!sees_write(true, false) && !sees_write(true, false));
    EXPECT(sees_write(false, false) && sees_write(false, false) && !sees_write(false, false));
}

CASE(waits_only_for_the_record_it_saw) {
    Launch writer = {1, 1, new_stream()}, reader = {1, 1, new_stream()};
    float *value = pinned_float(0), *seen = pinned_float(-1);
    cudaEvent_t event = new_event();
    OK(writer(set_value, value, 1));
    OK(cudaEventRecord(event, writer.stream));
    OK(cudaStreamWaitEvent(reader.stream, event));
    OK(writer(set_value, value, 2));
    OK(cudaEventRecord(event, writer.stream));
    OK(reader(copy_value, seen, value));
    OK(cudaStreamSynchronize(reader.stream));
    EXPECT(*seen == (is_reverse_order() ? 2 : 1));
}

CASE(reads_pinned_memory_late) {
    cudaStream_t stream = new_stream();
    float *data = fresh(2), *pinned = pinned_float(1), *result = pinned_float(0), pageable = 1;
    OK(cudaMemcpyAsync(data, pinned, 4, cudaMemcpyHostToDevice, stream));
    OK(cudaMemcpyAsync(data + 1, &pageable, 4, cudaMemcpyHostToDevice, stream));
    OK(cudaMemcpyAsync(result, data, 4, cudaMemcpyDeviceToHost, stream));
    *pinned = pageable = 2;
    EXPECT(*result == 0);
    EXPECT(download(data, 2, stream) == Floats{2, 1} && *result == 2);
}

CASE(captures_arguments_at_launch) {
    float *data = fresh(1), value = 1;
    cudaLaunchConfig_t config = {};
    OK(cudaLaunchKernelEx(&config, set_value, data, value));
    value = 2; // NOLINT(clang-analyzer-deadcode.DeadStores): a late reader would see it
    config.gridDim = 0;
    EXPECT(download(data, 1) == Floats{1});
}

CASE(orders_only_blocking_streams_after_the_default) {
    cudaStream_t blocking;
    OK(cudaStreamCreate(&blocking));
    float *data = upload({1});
    OK(cudaMemset(data, 0, 4));
    EXPECT(download(data, 1, new_stream()) == Floats{is_reverse_order() ? 0.0F : 1.0F});
    EXPECT(download(data, 1, blocking) == Floats{0});
}

CASE(refuses_dead_handles) {
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    OK(cudaStreamDestroy(stream));
    OK(cudaEventDestroy(event));
    EXPECT(cudaStreamQuery(stream) == cudaErrorInvalidResourceHandle);
    EXPECT(cudaEventQuery(event) == cudaErrorInvalidResourceHandle);
}

CASE(serves_several_host_threads) {
    auto work = [] {
        Launch launch = {1, 64, new_stream()};
        float *total = upload({0});
        for (int i = 1; i <= 500; i++) {
            OK(launch(count_up, total));
            EXPECT(download(total, 1, launch.stream) == Floats{float(i)});
        }
    };
    std::thread first(work), second(work);
    work();
    first.join();
    second.join();
}
