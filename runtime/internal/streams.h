/* For the bindings: ordering a device's streams, and reading its numbers late. None of it is for the CPU. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* Hooks take turns on this many streams, from DDPRT_STREAM_HOOKS on. So a bucket's compression need not wait for the
 * transfer of the bucket before it. To ddprt_device_order, DDPRT_STREAM_HOOKS stands for all of them. */
enum { DDPRT_HOOK_STREAMS = 2 };

/* A point in the compute stream. */
typedef struct ddprt_mark ddprt_mark;

ddprt_status ddprt_mark_new(ddprt_mark **mark, ddprt_device *device, bool is_timed);
void ddprt_mark_free(ddprt_mark *mark);
/* Moves it to the end of what that stream holds now. */
ddprt_status ddprt_mark_record(ddprt_mark *mark);
/* Both are timed, and the host has waited for something later. */
ddprt_status ddprt_mark_seconds_between(double *seconds, const ddprt_mark *first, const ddprt_mark *second);
/* Makes the current stream wait for the mark, and for the non-finite checks of earlier hooks, so that its collectives
 * carry their flag. For anything else of theirs it waits only if it uses the same tensor. */
ddprt_status ddprt_mark_begin_hook(const ddprt_mark *ready);

bool ddprt_device_is_current_stream_idle(ddprt_device *device);

/* Numbers on their way from the compute stream to the host, each in a slot. */
typedef struct ddprt_readout ddprt_readout;

ddprt_status ddprt_readout_new(ddprt_readout **readout, ddprt_device *device, int slots);
void ddprt_readout_free(ddprt_readout *readout);
/* Queues the copy of a tensor's one element. */
ddprt_status ddprt_readout_start(ddprt_readout *readout, int slot, const ddprt_tensor *scalar);
bool ddprt_readout_has_arrived(const ddprt_readout *readout, int slot);
/* Waits for a slot, and so for all that were started before it, but for nothing later. */
ddprt_status ddprt_readout_wait(ddprt_readout *readout, int slot);
double ddprt_readout_value(const ddprt_readout *readout, int slot);

/* How many of a device's labels are not `ignored`, if the host knows that from uploading them; else -1. */
double ddprt_tensor_count_labels(const ddprt_tensor *labels, int32_t ignored);

#pragma GCC visibility pop
