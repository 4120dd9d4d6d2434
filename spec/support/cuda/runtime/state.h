// What the parts of the emulation share. One lock guards all of it, and queued work runs under that lock.
#ifndef EMULATED_STATE_H
#define EMULATED_STATE_H

#include <cuda_runtime.h>

#include <cstdint>

#pragma GCC visibility push(default)
namespace emulated {

// In every float format these bytes are a NaN.
constexpr int poison = 0xff;

enum class Order { alternate, forward, reverse };

struct Switches {
    int gpus;
    bool has_driver;
    size_t memory_nbytes;
    Order order;
    int capability;
};

const Switches &switches();

// Whether the `turn`th choice between two orders takes the reverse one.
bool is_reversed(uint64_t turn);

struct Counters {
    int launches, mallocs, host_waits, gemms, nccl_calls, modules;
};

extern Counters counters;

// Device memory is closed whenever the lock is free.
struct Lock {
    Lock();
    ~Lock();
    Lock(const Lock &) = delete;
    // Lets other threads, and other processes, get on for a moment.
    static void pause();
};

int current_device();

// Why no call can succeed: no driver, no GPU, or a kernel that failed. As on a GPU, a failure lasts.
cudaError_t standing_error();
void fail_device(cudaError_t error);
cudaError_t remember(cudaError_t result);

// Tells stderr which rule was broken, since a status alone does not.
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);
#define EMULATED_REFUSE(status, ...) (emulated::complain(__VA_ARGS__), (status))

// The frame of every runtime call.
template <class Body> cudaError_t runtime_call(Body body) {
    Lock lock;
    cudaError_t result = standing_error() ? standing_error() : body();
    return remember(standing_error() ? standing_error() : result);
}

} // namespace emulated
#pragma GCC visibility pop

#endif
