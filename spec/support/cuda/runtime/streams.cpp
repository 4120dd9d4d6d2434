// The runtime's calls on streams and events.
#include <set>

#include "queue.h"

using namespace emulated;

struct CUevent_st {
    int device;
    Marker recorded;
    bool has_timing;
};

namespace {

auto &events = *new std::set<cudaEvent_t>;

template <class Body> cudaError_t stream_call(const char *call, cudaStream_t handle, Body body) {
    return runtime_call([&] {
        cudaStream_t stream = find_stream(call, handle);
        return stream ? body(stream) : cudaErrorInvalidResourceHandle;
    });
}

template <class Body> cudaError_t event_call(const char *call, cudaEvent_t event, Body body) {
    return runtime_call([&] {
        if (!events.count(event))
            return EMULATED_REFUSE(cudaErrorInvalidResourceHandle, "%s: the event was destroyed or never created",
                                   call);
        return body();
    });
}

} // namespace

cudaError_t cudaDeviceSynchronize() {
    return runtime_call([] {
        wait_for_device(current_device());
        return cudaSuccess;
    });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return runtime_call([&] {
        if (least)
            *least = 0;
        if (greatest)
            *greatest = -5;
        return cudaSuccess;
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return runtime_call([&] {
        if (flags > cudaStreamNonBlocking)
            return EMULATED_REFUSE(cudaErrorInvalidValue, "cudaStreamCreate: unknown flags %#x", flags);
        *stream = create_stream(flags != cudaStreamNonBlocking);
        return cudaSuccess;
    });
}

// A priority is a hint, which promises no order.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

// Its queued work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    return stream_call(__func__, handle, [&](cudaStream_t stream) {
        if (!handle)
            return EMULATED_REFUSE(cudaErrorInvalidResourceHandle, "the default stream cannot be destroyed");
        stream->is_destroyed = true;
        return cudaSuccess;
    });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    return stream_call(__func__, handle,
                       [](cudaStream_t stream) { return query(end_of(stream)) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    return stream_call(__func__, handle, [](cudaStream_t stream) {
        wait_for(stream->is_blocking ? enqueue(stream, nullptr) : end_of(stream));
        return cudaSuccess;
    });
}

// Waits for what the event holds now: nothing if it was never recorded, and no later record.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    return event_call(__func__, event, [&] {
        cudaStream_t stream = find_stream("cudaStreamWaitEvent", handle);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        if (flags)
            return EMULATED_REFUSE(cudaErrorInvalidValue, "cudaStreamWaitEvent: unknown flags %#x", flags);
        enqueue_wait(stream, event->recorded);
        return cudaSuccess;
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return runtime_call([&] {
        if (flags & ~unsigned(cudaEventBlockingSync | cudaEventDisableTiming))
            return EMULATED_REFUSE(cudaErrorInvalidValue, "cudaEventCreate: unknown flags %#x", flags);
        events.insert(*event = new CUevent_st{current_device(), {}, !(flags & cudaEventDisableTiming)});
        return cudaSuccess;
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return event_call(__func__, event, [&] {
        events.erase(event);
        delete event;
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    return event_call(__func__, event, [&] {
        cudaStream_t stream = find_stream("cudaEventRecord", handle, event->device);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        event->recorded = enqueue(stream, nullptr);
        return cudaSuccess;
    });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return event_call(__func__, event, [&] { return query(event->recorded) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return event_call(__func__, event, [&] {
        wait_for(event->recorded);
        return cudaSuccess;
    });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return runtime_call([&] {
        for (cudaEvent_t event : {start, end}) {
            if (!events.count(event) || !event->has_timing || !event->recorded.stream)
                return EMULATED_REFUSE(cudaErrorInvalidResourceHandle, "cudaEventElapsedTime: an event holds no time");
            if (event->recorded.stream->done < event->recorded.count)
                return cudaErrorNotReady;
        }
        *milliseconds = NAN;
        return cudaSuccess;
    });
}
