/* A communicator, and the state that a root shares with its splits. */
#pragma once

#include <pthread.h>

#include "comm/expected.h"
#include "comm/placement.h"
#include "comm/work.h"
#include "device/allocator.h"
#include "error.h"

/* How a communicator's collectives of device memory travel. The first of them chooses. */
typedef enum { DDPRT_ROUTE_UNCHOSEN, DDPRT_ROUTE_STAGED, DDPRT_ROUTE_NCCL } ddprt_route;

struct ddprt_comm {
    struct ddprt_root *root;
    ddprt_group group;
    _Atomic ddprt_route route;
    ddprt_peers *peers;
    void (*free_peers)(ddprt_peers *peers); /* NULL for those that last as long as the process */
    unsigned sends;
    ddprt_expected expected;
    uint64_t connected[DDPRT_CALL_SENDRECV + 1]; /* for each kind of call, a bit for each sort that NCCL has had */
    ddprt_comm *next;                            /* in the root's list */
    /* A communicator of ddprt_comm_with_wire passes its calls to `plain`, which keeps it in `with_wire`. */
    ddprt_comm *plain, *with_wire[DDPRT_BF16 + 1];
    ddprt_dtype wire;
};

/* What the MPI job sets on its root, before the first collective. All of it is zero on other roots. */
typedef struct {
    bool uses_nccl;              /* needs a `fail` that ends the process, since only that stops NCCL's work */
    bool shares_memory;          /* all ranks are on one host, so a collective is only copying */
    char *last_site;             /* gets the site of each collective */
    void (*on_mismatch)(void);   /* ends the job, with a report that covers the ranks outside the group too */
    void (*on_device_use)(void); /* CUDA or NCCL may have just registered exit handlers */
} ddprt_job_options;

typedef struct {
    ddprt_work *first, *last;
} ddprt_work_list;

/* One thread at a time is the runner, which alone advances work and calls the transport. */
typedef struct ddprt_root {
    ddprt_comm comm;
    ddprt_transport transport;
    ddprt_job_options job;
    const ddprt_gpu_group *gpu_group; /* a host's NCCL communicator, if there is one */
    /* If set, it may make the check and the all-reduce at once, and block. It leaves the data alone on a mismatch. */
    ddprt_status (*check_and_allreduce)(bool *done, ddprt_work *work);
    const ddprt_placement *(*placement_of)(const void *context); /* of a group of the transport; may be NULL */
    _Atomic double timeout, last_progress;
    _Atomic(ddprt_work *) awaited; /* what the program waits for */
    _Atomic ddprt_status status;   /* of the first failure, whose message is in `failure` */
    atomic_bool is_closed, has_mismatch;

    /* The program's thread owns these. */
    ddprt_traffic traffic;
    struct ddprt_recording *recording;
    ddprt_comm *others;
    ddprt_work *held;  /* work that still holds its tensors */
    size_t references; /* one for each work, and one until ddprt_comm_free */
    pthread_t thread;
    bool has_thread, has_used_device;

    /* The lock guards these. */
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_changed;
    ddprt_work_list queued;
    ddprt_work *current; /* has started, and holds up the queue */
    bool has_runner, has_unfinished, has_history;
    ddprt_label last_started;
    char failure[DDPRT_ERROR_NBYTES];

    /* The runner owns these. */
    ddprt_work_list unfinished; /* have started, and let later work start */
    ddprt_span halves;
    ddprt_span lists, relayed, inbox; /* for the collectives of network.h */
    ddprt_allocator pinned;
    ddprt_backend pinned_source;
    bool has_noted_staging;
    int sendrecv_halvings; /* of the time that a sendrecv waits for its peers: see sendrecv_nccl.c */
} ddprt_root;

/* Adds a communicator of one rank to the root, for the caller to fill in. */
ddprt_status ddprt_root_add_comm(ddprt_comm **comm, ddprt_root *root);
void ddprt_root_release(ddprt_root *root);
/* For a communicator of ddprt_comm_over_messages: its ranks in the root, or NULL if it has all, in the root's order. */
const int *ddprt_comm_members(const ddprt_comm *comm);
