/* For a framework that has a GPU in use already. ddprt then works on the framework's stream, in memory from its
 * allocator, and through its NCCL communicator. A stream here is a cudaStream_t, and NULL is the default one.
 *
 * The GPU must be the calling thread's current device whenever libddprt is called. Only that thread calls back. */
#pragma once

#include "error.h"

enum { DDPRT_PROBLEM_NBYTES = 1024 }; /* the room for a callback's message */

typedef struct {
    int index;
    void *stream; /* the current one, at the time of opening */
    /* Memory that `stream` may use at once, aligned to 256. After a failure `data` is left NULL. */
    void (*allocate)(void **data, char *problem, size_t nbytes, void *stream);
    /* It does not wait. The memory must not be reused before these streams have done what they hold now. */
    void (*free)(void *data, void *const *streams, int count);
} ddprt_gpu_host;

/* Opens the device "cuda", for the rest of the process. It copies the table. */
DDPRT_EXPORT ddprt_status ddprt_gpu_open(const ddprt_gpu_host *host);
/* Makes this the compute stream. The caller has ordered it after the last one. */
DDPRT_EXPORT ddprt_status ddprt_gpu_use_stream(void *stream);
/* Gives back the scratch memory of kernels and collectives, which take it again when they need it. */
DDPRT_EXPORT void ddprt_gpu_free_scratch(void);

typedef enum {
    DDPRT_GPU_SUM, /* of f32, in `received` */
    DDPRT_GPU_MAX, /* of i32, in `received` */
    DDPRT_GPU_BROADCAST,
    DDPRT_GPU_ALLGATHER,
    DDPRT_GPU_SEND,
    DDPRT_GPU_RECV
} ddprt_gpu_call_kind;

typedef struct {
    ddprt_gpu_call_kind kind;
    int peer; /* or the root; a rank of the whole group */
    const void *sent;
    void *received;
    size_t nbytes; /* of one rank's part */
} ddprt_gpu_call;

/* An NCCL communicator with the ranks of a root, which the framework's program uses too. */
typedef struct {
    /* Queues one collective of all ranks, or any number of sends and receives as one NCCL group. */
    void (*launch)(bool *is_queued, char *problem, const ddprt_gpu_call *calls, int count, void *stream);
    /* How many collectives the program has made on it. */
    void (*count_own)(int64_t *count);
} ddprt_gpu_group;

/* Sends a root's collectives of device memory through the group, which must outlive it. Each is then launched before
 * the call that starts it returns. The root is one of ddprt_comm_over_messages, and has not been used yet. */
DDPRT_EXPORT void ddprt_comm_use_gpu_group(ddprt_comm *root, const ddprt_gpu_group *group);
