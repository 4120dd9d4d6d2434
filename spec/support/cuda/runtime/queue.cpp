#include "queue.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <map>
#include <thread>
#include <vector>

namespace emulated {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t most_pending = 4096; // a GPU's queue is finite too
constexpr std::chrono::milliseconds idle_delay{20};

struct Promise {
    Marker marker;
    Clock::time_point due;
};

// Never destroyed, because other threads may still call while the process exits.
auto &streams = *new std::vector<cudaStream_t>;
auto &default_streams = *new std::map<int, cudaStream_t>;
auto &promises = *new std::vector<Promise>;
bool is_keeping_promises;
uint64_t turn, queued_count;

bool is_reached(const Marker &marker) {
    return !marker.stream || marker.stream->done >= marker.count;
}

// Runs what the marker depends on and nothing else. After a failure, work is dropped.
bool advance(const Marker &marker) {
    while (!is_reached(marker)) {
        CUstream_st::Entry &entry = marker.stream->pending.front();
        if (!advance(entry.after) || (entry.work && !standing_error() && !entry.work()))
            return false;
        marker.stream->pending.pop_front();
        marker.stream->done++;
    }
    return true;
}

// Whether all of one stream's work was queued before any of the other's.
bool is_all_earlier(cudaStream_t one, cudaStream_t other) {
    auto is_work = [](const CUstream_st::Entry &entry) { return bool(entry.work); };
    auto last = std::find_if(one->pending.rbegin(), one->pending.rend(), is_work);
    auto first = std::find_if(other->pending.begin(), other->pending.end(), is_work);
    return last == one->pending.rend() || first == other->pending.end() || last->number < first->number;
}

// Streams that nothing orders against this one either stay behind or go first. By default, one whose going first would
// only be the host's own order always stays behind.
void let_others_overtake(cudaStream_t stream) {
    auto is_rival = [&](cudaStream_t other) {
        return other != stream && !other->pending.empty() &&
               (switches().order != Order::alternate || !is_all_earlier(other, stream));
    };
    std::vector<cudaStream_t> rivals;
    std::copy_if(streams.rbegin(), streams.rend(), std::back_inserter(rivals), is_rival);
    if (!rivals.empty() && is_reversed(++turn))
        for (cudaStream_t rival : rivals)
            advance(end_of(rival));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): another thread may record the event again during a pause.
void finish(Marker marker) {
    if (!is_reached(marker))
        let_others_overtake(marker.stream);
    while (!advance(marker))
        Lock::pause();
}

// The default stream and the blocking streams of its device wait for each other.
void follow_default_stream(cudaStream_t stream) {
    if (!stream->is_blocking)
        return;
    cudaStream_t standard = default_streams[stream->device];
    for (cudaStream_t other : streams)
        if (other != stream && other->device == stream->device && other->is_blocking && !other->pending.empty() &&
            (stream == standard || other == standard))
            stream->pending.push_back({end_of(other), nullptr});
}

void keep_promises() {
    Lock lock;
    while (!promises.empty()) {
        auto is_kept = [](const Promise &promise) {
            return Clock::now() < promise.due ? is_reached(promise.marker) : advance(promise.marker);
        };
        promises.erase(std::remove_if(promises.begin(), promises.end(), is_kept), promises.end());
        Lock::pause();
    }
    is_keeping_promises = false;
}

} // namespace

cudaStream_t create_stream(bool is_blocking) {
    return streams.emplace_back(new CUstream_st{current_device(), is_blocking});
}

cudaStream_t find_stream(const char *call, cudaStream_t handle) {
    if (!handle) {
        cudaStream_t &standard = default_streams[current_device()];
        return standard ? standard : standard = create_stream(true);
    }
    if (std::find(streams.begin(), streams.end(), handle) == streams.end() || handle->is_destroyed)
        return EMULATED_REFUSE(nullptr, "%s: the stream was destroyed or never created", call);
    return handle;
}

cudaStream_t find_stream(const char *call, cudaStream_t handle, int device) {
    cudaStream_t stream = find_stream(call, handle);
    if (stream && stream->device != device)
        return EMULATED_REFUSE(nullptr, "%s: the stream is on device %d, not %d", call, stream->device, device);
    return stream;
}

Marker end_of(cudaStream_t stream) {
    return {stream, stream->done + stream->pending.size(), stream->followed};
}

Marker enqueue(cudaStream_t stream, Work work) {
    if (stream->pending.size() >= most_pending)
        advance({stream, stream->done + most_pending / 2});
    follow_default_stream(stream);
    if (work)
        stream->followed[stream] = queued_count + 1;
    stream->pending.push_back({{}, std::move(work), queued_count++});
    return end_of(stream);
}

void enqueue_wait(cudaStream_t stream, const Marker &marker) {
    for (auto [other, number] : marker.followed)
        stream->followed[other] = std::max(stream->followed[other], number);
    if (!is_reached(marker))
        stream->pending.push_back({marker, nullptr});
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): as for finish.
bool query(Marker marker) {
    if (is_reached(marker))
        return true;
    marker.stream->was_asked = !marker.stream->was_asked;
    if (marker.stream->was_asked)
        return false;
    let_others_overtake(marker.stream);
    bool is_done = advance(marker);
    marker.stream->was_asked = !is_done;
    return is_done;
}

void wait_for(const Marker &marker) {
    counters.host_waits++;
    finish(marker);
}

void wait_for_device(int device) {
    counters.host_waits++;
    std::vector<Marker> ends;
    for (cudaStream_t stream : streams)
        if (stream->device == device)
            ends.push_back(end_of(stream));
    for (const Marker &end : ends)
        finish(end);
}

void reach_eventually(const Marker &marker) {
    promises.push_back({marker, Clock::now() + idle_delay});
    if (std::exchange(is_keeping_promises, true))
        return;
    // The thread inherits this mask, and so leaves the program's signals to the program's threads.
    sigset_t blocked, earlier;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &earlier);
    std::thread(keep_promises).detach();
    pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
}

} // namespace emulated

// The record of ordering. Streams count from 0 in the order of their making, and all streams' work from 1.
extern "C" __attribute__((visibility("default"))) double ddprt_emulation_followed(int later, int earlier) {
    emulated::Lock lock;
    return double(emulated::streams.at(later)->followed[emulated::streams.at(earlier)]);
}
