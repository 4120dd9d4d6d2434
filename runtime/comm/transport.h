/* What moves a collective's data. The queue has compared the call across ranks before a transport sees it. */
#ifndef DDPRT_TRANSPORT_H
#define DDPRT_TRANSPORT_H

#include <ddprt.h>

typedef enum {
    DDPRT_CALL_BARRIER,
    DDPRT_CALL_ALLREDUCE,
    DDPRT_CALL_REDUCE,
    DDPRT_CALL_BROADCAST,
    DDPRT_CALL_ALLGATHER,
    DDPRT_CALL_REDUCE_SCATTER,
    DDPRT_CALL_ALLTOALL,
    DDPRT_CALL_SENDRECV,
    DDPRT_CALL_SPLIT,
    DDPRT_CALL_LEAVE
} ddprt_call_kind;

enum { DDPRT_NO_RANK = -1 };

typedef struct {
    ddprt_call_kind kind;
    ddprt_comm *comm;
    ddprt_reduction op;
    int root, to, from;
    /* The same memory in an allreduce, a reduce and a broadcast. Only a sendrecv can have two dtypes. */
    const void *sent;
    void *received;
    ddprt_dtype sent_dtype, received_dtype;
    size_t sent_count, received_count;
    /* Each rank's share of `sent` and of `received`, where those are split; otherwise NULL. */
    const size_t *sent_counts, *received_counts;
    const struct ddprt_label *label;
    void *progress; /* the transport's, from `start` until `poll` says done */
} ddprt_call;

/* One thread at a time runs these, in the order of the calls. A failure ends the job. */
typedef struct {
    ddprt_status (*start)(ddprt_call *call); /* may wait for the other ranks, except in a sendrecv */
    ddprt_status (*poll)(bool *done, ddprt_call *call);
} ddprt_transport;

#endif
