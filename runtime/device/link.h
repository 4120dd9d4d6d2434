/* What a device with memory of its own gives collectives: a stream beside the lanes, pinned memory to stage through,
 * and a direct way to other ranks' devices. Any thread may call these. */
#ifndef DDPRT_LINK_H
#define DDPRT_LINK_H

#include "comm/transport.h"
#include "kernels.h"

typedef struct ddprt_mark ddprt_mark;   /* a point in a stream */
typedef struct ddprt_peers ddprt_peers; /* the devices of one communicator, connected */

/* What a rank tells the others before they choose between the direct way and staging. */
typedef struct {
    char device_id[16];
    bool may_share_device;
    char obstacle[239]; /* why this rank cannot go the direct way; empty if it can */
} ddprt_introduction;

typedef struct {
    char bytes[128];
} ddprt_meeting_place;

typedef struct ddprt_link {
    /* Marks the end of a lane, or with NULL that of the link's own stream. */
    ddprt_status (*mark)(ddprt_mark **mark, ddprt_stream *lane);
    void (*forget)(ddprt_mark *mark);
    ddprt_status (*is_reached)(bool *reached, ddprt_mark *mark);
    /* What the link's stream, or the lane, is given from now on waits for the mark. */
    ddprt_status (*follow)(ddprt_mark *mark);
    ddprt_status (*wait_event)(ddprt_stream *lane, ddprt_mark *mark);

    ddprt_status (*allocate_pinned)(void **data, size_t nbytes);
    void (*free_pinned)(void *data, size_t nbytes);
    /* Between pinned memory and the device, on the link's stream. */
    ddprt_status (*copy)(void *dst, const void *src, size_t nbytes);

    ddprt_status (*introduce)(ddprt_introduction *introduction);
    ddprt_status (*pick_meeting_place)(ddprt_meeting_place *place);
    ddprt_status (*connect)(ddprt_peers **peers, const ddprt_meeting_place *place, int rank, int size);
    /* Queues any collective but a sendrecv on the link's stream. `flag` is NULL, or device memory that rides along. */
    ddprt_status (*launch)(ddprt_peers *peers, const ddprt_call *call, int32_t *flag);
    /* Reports a connection that has failed. It does not wait. */
    ddprt_status (*check)(void);
    /* Ends all connections. Aborting cuts their work short, and may hang; either way nothing may follow but an exit. */
    void (*disconnect)(bool aborting);
} ddprt_link;

#endif
