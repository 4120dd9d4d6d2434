/* The order between a device's streams. Each has a clock, which ticks when an event is recorded on it, and knows up to
 * which tick of the others it is ordered after them. So the host can tell, without asking the device, whether one
 * stream may use what another has used. */
#pragma once

#include "device/device.h"

typedef struct {
    uint64_t of[DDPRT_STREAM_COUNT];
} ddprt_clocks;

struct ddprt_mark {
    ddprt_device *device;
    void *event;
    bool is_timed;
    ddprt_clocks seen; /* by its stream, when it was recorded */
};

/* When each stream last used some memory, and last wrote it; 0 for never. */
typedef struct {
    ddprt_clocks used, written;
} ddprt_uses;

/* Makes the current stream wait for the other streams' uses that conflict with this one, unless it follows them. */
ddprt_status ddprt_uses_wait(const ddprt_uses *uses, ddprt_device *device, bool writing);
void ddprt_uses_add(ddprt_uses *uses, const ddprt_device *device, bool writing);

/* Comes after a kernel that may raise the non-finite flag, which is not claimed. */
ddprt_status ddprt_device_note_check(ddprt_device *device);
