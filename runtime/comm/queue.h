/* A root's queue of collectives. They start in program order: on the program's thread when it waits for one, and while
 * it does something else either on the root's thread or inside its polls. */
#pragma once

#include "comm/comm.h"

/* For pthread's timed waits. `seconds` is under 1. */
static inline struct timespec ddprt_deadline_after(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long nanoseconds = now.tv_nsec + (long)(seconds * 1e9);
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

ddprt_status ddprt_queue_open(ddprt_root *root);
/* Work that is already done is only held. */
void ddprt_queue_add(ddprt_work *work);
/* Fails the root with the last error, unless it has failed already. */
void ddprt_queue_fail(ddprt_root *root, ddprt_status status, const ddprt_label *label);
/* Runs a stage that blocks without pausing, and keeps sends and receives going meanwhile. */
ddprt_status ddprt_queue_run_blocking(ddprt_work *work, ddprt_stage *stage);

DDPRT_EXPORT ddprt_status ddprt_queue_wait_for_all(ddprt_root *root);
/* Stops the thread, and fails any unfinished work. */
DDPRT_EXPORT void ddprt_queue_close(ddprt_root *root);

typedef struct {
    bool is_waiting, has_label; /* the label is of what it waits for, or else of the last call */
    bool is_on_device;          /* that call has been launched, and the device has not finished it */
    double waiting_since;
    ddprt_label label;
} ddprt_queue_state;

/* For a watchdog's thread. It also starts any work that nobody has polled. */
DDPRT_EXPORT ddprt_queue_state ddprt_queue_inspect(ddprt_root *root);
