/* For the bindings: what a rank did when, as events of Chrome's trace format. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* Starts to record spans, collectives among them. Times count from `origin`, on the clock of ddprt_seconds. A span
 * that finds `most_nbytes` of text not yet taken is dropped. */
ddprt_status ddprt_timeline_open(int rank, double origin, size_t most_nbytes);
/* Returns how many spans were dropped. */
size_t ddprt_timeline_close(void);
/* Adds a span that ends now, to a bucket's track or with 0 to the step's. Those of a track must nest. */
void ddprt_timeline_add(const char *name, int64_t step, int bucket, double started);
/* The text so far is whole JSON objects, each after a comma. */
size_t ddprt_timeline_nbytes(void);
/* Moves its first `nbytes`, which an earlier ddprt_timeline_nbytes gave, to `text`. */
void ddprt_timeline_take(void *text, size_t nbytes);

#pragma GCC visibility pop
