/* Times the work of all a device's streams with CUDA events. tools/gpu/measure_hook.lua calls it. */
#include "backend.h"
#include "device/registry.h"

static cudaEvent_t started, stopped[DDPRT_STREAM_COUNT];

static ddprt_status record(cudaEvent_t *event, ddprt_device *device, int id) {
    if (!*event)
        DDPRT_CUDA_TRY(cudaEventCreateWithFlags(event, cudaEventDefault), "creating an event");
    const ddprt_cuda_queue *queue = device->backend.streams[id].native;
    return ddprt_cuda_status(cudaEventRecord(*event, queue->stream), "recording an event");
}

#pragma GCC visibility push(default)

/* Waits for the device first, so the time that follows includes the host's, whenever the GPU waits for a launch. */
ddprt_status ddprt_module_start_stopwatch(ddprt_device *device) {
    DDPRT_TRY(ddprt_device_synchronize(device));
    return record(&started, device, DDPRT_STREAM_COMPUTE);
}

/* The time until the last stream has done what is queued now. */
ddprt_status ddprt_module_read_stopwatch(float *milliseconds, ddprt_device *device) {
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++)
        DDPRT_TRY(record(&stopped[id], device, id));
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++) {
        float elapsed = 0;
        DDPRT_CUDA_TRY(cudaEventSynchronize(stopped[id]), "queued work");
        DDPRT_CUDA_TRY(cudaEventElapsedTime(&elapsed, started, stopped[id]), "reading two events");
        if (id == 0 || elapsed > *milliseconds)
            *milliseconds = elapsed;
    }
    return DDPRT_OK;
}

#pragma GCC visibility pop
