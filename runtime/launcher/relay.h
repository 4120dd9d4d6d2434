/* Copies a pipe to the launcher's stdout or stderr. It never waits, so a slow reader cannot delay the launcher's
 * answer to a signal. */
#pragma once

#include <limits.h>
#include <poll.h>
#include <stddef.h>

typedef struct {
    int from, to; /* `from` is -1 after the pipe's end */
    int error;    /* the errno of the first write that failed, after which all text is dropped */
    size_t done, nbytes;
    char text[PIPE_BUF]; /* a pipe that polls as ready takes this much without blocking */
} ddprt_relay;

/* What to poll for: room at `to` if text is waiting, and otherwise text at `from`. */
struct pollfd ddprt_relay_awaited(const ddprt_relay *relay);
void ddprt_relay_copy(ddprt_relay *relay);
