/* For a program that hosts libddprt: collectives that say where they come from, and communicators over a transport of
 * the program's own, such as a framework's process group.
 *
 * None of this loads MPI, installs a handler, changes a process-wide setting or ends the process. libddprt queues the
 * collectives, compares them across ranks, converts to 16 bits and copies device memory to the host. The transport
 * only moves and reduces host memory. */
#ifndef DDPRT_EMBED_H
#define DDPRT_EMBED_H

#include <ddprt.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- The collectives of ddprt.h, with a ddprt_call_info ---- */

/* What goes with a collective. Zeros and NULL, also for the whole of it, mean "none". It is copied. */
typedef struct {
    const char *site;    /* the caller's "file:line", for messages */
    const char *subject; /* names the call in messages; the ranks must agree on it, and on the step and the bucket */
    int64_t step;
    int bucket;         /* from 1 */
    ddprt_tensor *flag; /* one i32, which becomes 1 on every rank if it is 1 on any; a sendrecv leaves it alone */
    bool is_overhead;   /* it is bookkeeping, and does not count as payload */
    bool is_unchecked;  /* the ranks do not compare this call, which saves a round trip */
} ddprt_call_info;

/* This rank's totals over a root communicator and its splits. */
typedef struct {
    uint64_t payload_nbytes;    /* of the tensors handed over to be sent */
    uint64_t collectives;       /* overhead included */
    uint64_t world_collectives; /* those of all the root's ranks, overhead left out */
    uint64_t link_nbytes;       /* what the payloads take on this rank's link, by each collective's pattern */
    /* What they take out of a host. Its mean over the root's ranks is the mean over its hosts. It stays 0 under a
     * transport of the program's own. */
    uint64_t host_nbytes;
} ddprt_traffic;

const ddprt_traffic *ddprt_comm_traffic(const ddprt_comm *comm);

/* Groups the ranks of one `color`, ordered by `key`. Once the work is done, ddprt_work_group gives this rank's group,
 * which lives as long as the root, or NULL for a negative `color`. */
ddprt_status ddprt_comm_split_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, int color,
                                   int key);
ddprt_comm *ddprt_work_group(const ddprt_work *work);

ddprt_status ddprt_comm_barrier_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info);
ddprt_status ddprt_comm_allreduce_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *x, ddprt_reduction op);
ddprt_status ddprt_comm_reduce_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *x,
                                    ddprt_reduction op, int root);
ddprt_status ddprt_comm_broadcast_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *x, int root);
ddprt_status ddprt_comm_allgather_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *all, const ddprt_tensor *mine, const size_t *counts);
ddprt_status ddprt_comm_reduce_scatter_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                            ddprt_tensor *mine, const ddprt_tensor *all, const size_t *counts,
                                            ddprt_reduction op);
ddprt_status ddprt_comm_alltoall_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                      ddprt_tensor *received, const size_t *received_counts, const ddprt_tensor *sent,
                                      const size_t *sent_counts);
ddprt_status ddprt_comm_sendrecv_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                      ddprt_tensor *received, int from, const ddprt_tensor *sent, int to);

/* ---- Transports ---- */

/* The cross-rank check needs the first two. A transport may refuse any of the others. */
typedef enum {
    DDPRT_CALL_ALLREDUCE,
    DDPRT_CALL_ALLGATHER,
    DDPRT_CALL_REDUCE,
    DDPRT_CALL_BROADCAST,
    DDPRT_CALL_REDUCE_SCATTER,
    DDPRT_CALL_ALLTOALL,
    DDPRT_CALL_SEND,
    DDPRT_CALL_RECV,
    DDPRT_CALL_SPLIT,
    /* libddprt makes these from the others, so no transport gets them. */
    DDPRT_CALL_BARRIER,
    DDPRT_CALL_SENDRECV
} ddprt_call_kind;

/* A transport's communicator, as one of its ranks sees it. */
typedef struct {
    void *context;
    int rank, size;
} ddprt_group;

/* It stays at one address from `start` until `poll` says that it is done. */
typedef struct {
    ddprt_call_kind kind;
    ddprt_group group;
    ddprt_comm *comm;
    ddprt_dtype dtype;
    ddprt_dtype wire; /* f32, except in allreduce_narrowed */
    ddprt_reduction op;
    int root;
    int peer, tag;  /* a recv takes the peer's oldest send with its tag, which is from 0 to 32000 */
    int color, key; /* of a split, as in ddprt_comm_split */
    /* These are the same memory in an allreduce, a reduce and a broadcast. */
    const void *sent;
    void *received;
    size_t sent_count, received_count;
    /* Each rank's share of `sent` and of `received`, where those are split; otherwise NULL. */
    const size_t *sent_counts, *received_counts;

    /* The transport sets these. */
    void *state;          /* for its own use */
    ddprt_group split;    /* the result of a split, unless the color is negative */
    size_t *finite_count; /* unless NULL, it may add to this the elements of the result that it has seen to be finite */
} ddprt_call;

/* All ranks start their collectives in one order. Several calls can be under way at once, and each must make progress
 * whichever is polled. An entry that fails returns ddprt_transport_error(). */
typedef struct {
    ddprt_status (*start)(ddprt_call *call);
    ddprt_status (*poll)(bool *done, ddprt_call *call); /* must not block */

    /* The rest is optional. */

    /* Called once, when the root fails. After it returns, the transport must not touch any call or its memory. So a
     * transport that moves data outside `start` and `poll` needs this entry. */
    void (*fail)(void *context, const char *message);
    /* Called by ddprt_comm_free, for each split and then for the root. */
    void (*free)(void *context);
    /* A fused, blocking all-reduce of f32 that travels as `call->wire`, multiplied by `scale`. It may leave `done`
     * false on all ranks, and libddprt then converts the values itself. */
    ddprt_status (*allreduce_narrowed)(bool *done, const ddprt_call *call, float scale);
    /* If set, `start` may block, except for a send or a recv. The root then gets a thread, which calls the entries
     * while the program computes. Otherwise they run on the program's thread, inside its polls and waits. */
    bool may_block;
} ddprt_transport;

/* Makes a root communicator, with a queue of its own. It copies the table, and does not communicate. */
ddprt_status ddprt_comm_new(ddprt_comm **root, const ddprt_transport *transport, void *context, int rank, int size);
/* Frees a root and its splits, and ignores any other communicator. Unfinished work fails, and still needs freeing. */
void ddprt_comm_free(ddprt_comm *root);
/* The root fails when its unfinished work has made no progress for this long. The default is 300 seconds. */
ddprt_status ddprt_comm_set_timeout(ddprt_comm *comm, double seconds);
/* Moves the root's queue on, as ddprt_work_poll does. */
void ddprt_comm_poll(ddprt_comm *comm);

/* Keeps the message for ddprt_last_error(), and returns DDPRT_ECOMM. */
ddprt_status ddprt_transport_error(const char *message);
/* A `start` that blocks calls this between two tests of what it waits for, and returns any failure. It keeps sends and
 * receives going, and leaves the core to other threads. `since` starts as 0. */
ddprt_status ddprt_transport_pause(const ddprt_call *call, double *since);
/* Restarts the timeout, for a long call that is making progress. */
void ddprt_transport_note_progress(const ddprt_call *call);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
