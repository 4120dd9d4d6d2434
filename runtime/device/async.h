/* What a device whose work is queued gives the runtime, so that the host need not wait for it. */
#pragma once

#include "cuda/guarded.h"

typedef struct ddprt_async {
    /* It makes the event if `*event` is NULL. Recording one again does not affect earlier waits for it. */
    ddprt_status (*record)(void **event, ddprt_stream *stream, bool is_timed);
    /* The stream's later work waits for the event. */
    ddprt_status (*follow)(ddprt_stream *stream, void *event);
    bool (*is_reached)(void *event); /* true after a failure too, which `wait` then reports */
    ddprt_status (*wait)(void *event);
    ddprt_status (*seconds_between)(double *seconds, void *first, void *second); /* both are timed, and reached */
    void (*destroy)(void *event);

    ddprt_status (*pin)(void **data, size_t nbytes);
    void (*unpin)(void *data);
    ddprt_status (*start_download)(void *pinned, const void *data, size_t nbytes, ddprt_stream *stream);

    const ddprt_guarded_kernels *guarded;
} ddprt_async;
