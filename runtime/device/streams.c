#include <stdlib.h>

#include "device/registry.h"

static ddprt_status record(ddprt_mark *mark, ddprt_device *device, int id) {
    DDPRT_TRY(device->backend.async->record(&mark->event, &device->backend.streams[id], mark->is_timed));
    mark->seen = device->seen[id];
    device->seen[id].of[id]++;
    return DDPRT_OK;
}

static ddprt_status follow(ddprt_device *device, int id, const ddprt_mark *mark) {
    DDPRT_TRY(device->backend.async->follow(&device->backend.streams[id], mark->event));
    for (int other = 0; other < DDPRT_STREAM_COUNT; other++)
        if (mark->seen.of[other] > device->seen[id].of[other])
            device->seen[id].of[other] = mark->seen.of[other];
    return DDPRT_OK;
}

static ddprt_status order(ddprt_device *device, int later, int earlier) {
    DDPRT_TRY(record(&device->ends[earlier], device, earlier));
    return follow(device, later, &device->ends[earlier]);
}

static bool stands_for(ddprt_stream_id named, int id) {
    return (named == DDPRT_STREAM_COMPUTE) == (id == DDPRT_STREAM_COMPUTE);
}

ddprt_status ddprt_device_order(ddprt_device *device, ddprt_stream_id later, ddprt_stream_id earlier) {
    for (int first = 0; device->backend.async && first < DDPRT_STREAM_COUNT; first++)
        for (int second = 0; second < DDPRT_STREAM_COUNT; second++)
            if (first != second && stands_for(earlier, first) && stands_for(later, second))
                DDPRT_TRY(order(device, second, first));
    return DDPRT_OK;
}

bool ddprt_device_stream_is_idle(ddprt_device *device, ddprt_stream_id id) {
    for (int each = 0; each < DDPRT_STREAM_COUNT; each++)
        if (stands_for(id, each) && !device->backend.is_idle(&device->backend.streams[each]))
            return false;
    return true;
}

bool ddprt_device_is_current_stream_idle(ddprt_device *device) {
    return device->backend.is_idle(ddprt_device_stream(device));
}

ddprt_status ddprt_uses_wait(const ddprt_uses *uses, ddprt_device *device, bool writing) {
    const ddprt_clocks *conflicts = writing ? &uses->used : &uses->written;
    for (int other = 0; other < DDPRT_STREAM_COUNT; other++)
        if (conflicts->of[other] > device->seen[device->current].of[other])
            DDPRT_TRY(order(device, device->current, other));
    return DDPRT_OK;
}

void ddprt_uses_add(ddprt_uses *uses, const ddprt_device *device, bool writing) {
    uint64_t now = device->seen[device->current].of[device->current];
    uses->used.of[device->current] = now;
    if (writing)
        uses->written.of[device->current] = now;
}

/* The clock does not tick, since a fused function may have claimed tensors for kernels that it has yet to launch. */
ddprt_status ddprt_device_note_check(ddprt_device *device) {
    if (!device->backend.async || device->current == DDPRT_STREAM_COMPUTE)
        return DDPRT_OK;
    return device->backend.async->record(&device->checked[device->current], ddprt_device_stream(device), false);
}

ddprt_status ddprt_mark_new(ddprt_mark **mark, ddprt_device *device, bool is_timed) {
    *mark = malloc(sizeof **mark);
    DDPRT_TRY(ddprt_expect_memory(*mark));
    **mark = (ddprt_mark){.device = device, .is_timed = is_timed};
    return DDPRT_OK;
}

void ddprt_mark_free(ddprt_mark *mark) {
    if (mark->event)
        mark->device->backend.async->destroy(mark->event);
    free(mark);
}

ddprt_status ddprt_mark_record(ddprt_mark *mark) {
    return record(mark, mark->device, DDPRT_STREAM_COMPUTE);
}

ddprt_status ddprt_mark_seconds_between(double *seconds, const ddprt_mark *first, const ddprt_mark *second) {
    return first->device->backend.async->seconds_between(seconds, first->event, second->event);
}

ddprt_status ddprt_mark_begin_hook(const ddprt_mark *ready) {
    ddprt_device *device = ready->device;
    for (unsigned other = 0; other < DDPRT_STREAM_COUNT; other++)
        if (other != device->current && device->checked[other])
            DDPRT_TRY(device->backend.async->follow(ddprt_device_stream(device), device->checked[other]));
    return follow(device, device->current, ready);
}
