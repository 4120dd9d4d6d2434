/* The launcher's stdout. mpirun would lose what it cannot write and still exit with 0, so it writes to us. */
#ifndef DDPRT_OUTPUT_H
#define DDPRT_OUTPUT_H

#include <limits.h>
#include <poll.h>
#include <stddef.h>

typedef struct {
    int from;  /* mpirun's stdout; -1 at its end */
    int error; /* the errno of the first write that failed, after which all is dropped */
    size_t done, nbytes;
    char text[PIPE_BUF]; /* what a pipe that polls as ready takes without blocking */
} ddprt_output;

/* What to poll for. */
struct pollfd ddprt_output_awaited(const ddprt_output *output);
/* Copies some of what can be copied without waiting, so that a slow reader cannot keep the launcher from its signals.
 */
void ddprt_output_copy(ddprt_output *output);

#endif
