// Streams as queues of work that runs only when something needs it.
#ifndef EMULATED_QUEUE_H
#define EMULATED_QUEUE_H

#include <deque>
#include <functional>
#include <map>

#include "state.h"

#pragma GCC visibility push(default)
namespace emulated {

// For each stream, the number of the last piece of its work that something is ordered after, by streams and events.
using Followed = std::map<cudaStream_t, uint64_t>;

// Reached once the stream has done `count` pieces of work; always, without a stream.
struct Marker {
    cudaStream_t stream = nullptr;
    uint64_t count = 0;
    Followed followed = {};
};

// Returns false while it waits for another process, and is then called again.
using Work = std::function<bool()>;

cudaStream_t create_stream(bool is_blocking);
// Resolves the default stream. Complains and returns null for a handle that is not live.
cudaStream_t find_stream(const char *call, cudaStream_t handle);
// The same, and the stream must be that device's.
cudaStream_t find_stream(const char *call, cudaStream_t handle, int device);

Marker end_of(cudaStream_t stream);
Marker enqueue(cudaStream_t stream, Work work);
void enqueue_wait(cudaStream_t stream, const Marker &marker);

// The first time that it is asked about pending work, a stream says no without trying.
bool query(Marker marker);
void wait_for(const Marker &marker);
void wait_for_device(int device);
// Has the marker reached after a while even if the host never asks, because another process depends on it.
void reach_eventually(const Marker &marker);

} // namespace emulated
#pragma GCC visibility pop

struct CUstream_st {
    struct Entry {
        emulated::Marker after;
        emulated::Work work;
        uint64_t number = 0; // among the work of all streams
    };

    int device;
    bool is_blocking;
    bool is_destroyed = false, was_asked = false;
    uint64_t done = 0;
    std::deque<Entry> pending = {};
    emulated::Followed followed = {}; // by its next work
};

#endif
