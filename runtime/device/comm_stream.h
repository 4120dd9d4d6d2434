/* What a device with memory of its own gives collectives: a third stream, pinned memory to stage through, and NCCL.
 * Any thread may call these. */
#pragma once

#include "call.h"
#include "device/gpu_host.h"
#include "kernels.h"

typedef struct ddprt_event ddprt_event;
typedef struct ddprt_placement ddprt_placement;
typedef struct ddprt_peers ddprt_peers; /* an NCCL communicator */

/* What the ranks exchange before they choose between NCCL and staging. */
typedef struct {
    char device_id[16];
    int bus_id[3]; /* which the instances of one partitioned GPU share, though each has an id of its own */
    bool may_share_device;
    char obstacle[239]; /* why this rank cannot use NCCL; empty if it can */
} ddprt_device_info;

typedef struct {
    char bytes[128];
} ddprt_unique_id;

typedef struct ddprt_comm_stream {
    /* Records an event on `stream`, or with NULL on the communication stream. */
    ddprt_status (*record_event)(ddprt_event **event, ddprt_stream *stream);
    void (*destroy_event)(ddprt_event *event);
    ddprt_status (*query_event)(bool *reached, ddprt_event *event);
    /* Later work on the communication stream, or on `stream`, waits for the event. */
    ddprt_status (*wait_event)(ddprt_event *event);
    ddprt_status (*stream_wait_event)(ddprt_stream *stream, ddprt_event *event);

    ddprt_status (*allocate_pinned)(void **data, size_t nbytes);
    void (*free_pinned)(void *data, size_t nbytes);
    /* Copies between pinned memory and the device, on the communication stream. */
    ddprt_status (*copy)(void *dst, const void *src, size_t nbytes);

    ddprt_status (*get_info)(ddprt_device_info *info);
    ddprt_status (*get_unique_id)(ddprt_unique_id *id);
    /* `placement` may be NULL, and is copied. */
    ddprt_status (*connect)(ddprt_peers **peers, const ddprt_unique_id *id, const ddprt_group *ranks,
                            const ddprt_placement *placement);
    /* Queues any collective but a sendrecv. `flag` is NULL, or device memory that is reduced with it. */
    ddprt_status (*launch)(ddprt_peers *peers, const ddprt_call *call, int32_t *flag);
    /* Queues a send and a recv, either of which may be empty, as one group. Its sendrecv has been reserved for. */
    ddprt_status (*sendrecv)(ddprt_peers *peers, const ddprt_call *send, const ddprt_call *recv);
    /* Reports a connection that has failed. It does not wait. */
    ddprt_status (*check)(void);
    /* Ends all connections. Aborting cuts their work short, and may hang. Either way the process must exit next. */
    void (*disconnect)(bool aborting);

    /* In place of `connect`, for a host's communicator. `members` lists a subgroup's ranks in it, and is else NULL. */
    ddprt_status (*adopt)(ddprt_peers **peers, const ddprt_gpu_group *group, const int *members,
                          const ddprt_group *ranks, const ddprt_placement *placement);
    void (*free_adopted)(ddprt_peers *peers);
    /* Takes the memory that `launch` will need for the call. */
    ddprt_status (*reserve)(const ddprt_peers *peers, const ddprt_call *call);
    /* Whether NCCL, which allocates for itself when it connects, may find too little memory free. */
    bool (*is_short_of_memory)(void);

    /* Kernels for any stream, which let a mean's divisions share a pass with a check for inf and NaN. */
    void (*divide)(float *x, float divisor, size_t count, ddprt_stream *stream);
    void (*check_and_divide)(float *x, int32_t *flag, float scale, float divisor, size_t count, ddprt_stream *stream);
} ddprt_comm_stream;
