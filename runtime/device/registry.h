/* An open device: its backend, and what the runtime keeps beside it. */
#pragma once

#include "device/allocator.h"
#include "error.h"

struct ddprt_device {
    ddprt_backend backend;
    ddprt_allocator allocator;
    ddprt_stream_id current;
    ddprt_block *scratch[DDPRT_STREAM_COUNT];
    ddprt_status scratch_status;
    ddprt_clocks seen[DDPRT_STREAM_COUNT]; /* by each stream; its own clock is the present one */
    ddprt_mark ends[DDPRT_STREAM_COUNT];
    void *checked[DDPRT_STREAM_COUNT]; /* the event after each stream's last non-finite check */
};

static inline ddprt_stream *ddprt_device_stream(ddprt_device *device) {
    return &device->backend.streams[device->current];
}

/* Waits for all streams, and leaves their kernels' faults for the next check. */
ddprt_status ddprt_device_wait(ddprt_device *device);
/* Reports, once, whatever has gone wrong in the kernels so far. It does not wait. */
ddprt_status ddprt_device_check(ddprt_device *device);

/* Which of this host's ranks this is, for picking a GPU. */
DDPRT_EXPORT void ddprt_device_set_local_rank(int local_rank);
/* For the MPI job. Unless the user has chosen a thread count, it takes this rank's share of the cores that it has in
 * common with `ranks_on_my_cores` ranks, itself included, and of the container's CPU quota. */
DDPRT_EXPORT void ddprt_threads_share(int ranks_on_my_cores, int ranks_on_host);
/* Whether this rank has a core that no compute thread uses. */
bool ddprt_threads_leave_a_core(void);
