/* NCCL's functions as calls to a host's process group. A second communicator on its GPU could deadlock with its own. */
#include <stdlib.h>

#include "nccl_library.h"

struct ncclComm {
    const ddprt_gpu_group *group;
    const int *members;
    int count;
    ddprt_gpu_call messages[]; /* of the open group */
};

static char problem[DDPRT_PROBLEM_NBYTES];
static ddprt_nccl_comm grouped;
static cudaStream_t grouped_stream;

static int launch(ddprt_nccl_comm comm, const ddprt_gpu_call *calls, int count, cudaStream_t stream) {
    bool is_queued = false;
    problem[0] = '\0';
    comm->group->launch(&is_queued, problem, calls, count, stream);
    return !is_queued;
}

static const char *get_error_string(int result) {
    (void)result;
    return "the process group refused it";
}

static const char *get_last_error(ddprt_nccl_comm comm) {
    (void)comm;
    return problem;
}

static int group_start(void) {
    grouped = NULL;
    return 0;
}

static int group_end(void) {
    return grouped ? launch(grouped, grouped->messages, grouped->count, grouped_stream) : 0;
}

/* ddprt reduces only in place, and the operation decides the dtype. */
static int allreduce(const void *sent, void *received, size_t count, ddprt_nccl_dtype dtype, ddprt_nccl_op op,
                     ddprt_nccl_comm comm, cudaStream_t stream) {
    (void)dtype;
    ddprt_gpu_call_kind kind = op == DDPRT_NCCL_SUM ? DDPRT_GPU_SUM : DDPRT_GPU_MAX;
    return launch(comm, &(ddprt_gpu_call){kind, 0, sent, received, count * 4}, 1, stream);
}

/* The rest move bytes. */
static int broadcast(const void *sent, void *received, size_t count, ddprt_nccl_dtype dtype, int root,
                     ddprt_nccl_comm comm, cudaStream_t stream) {
    (void)dtype;
    return launch(comm, &(ddprt_gpu_call){DDPRT_GPU_BROADCAST, root, sent, received, count}, 1, stream);
}

static int allgather(const void *sent, void *received, size_t count, ddprt_nccl_dtype dtype, ddprt_nccl_comm comm,
                     cudaStream_t stream) {
    (void)dtype;
    return launch(comm, &(ddprt_gpu_call){DDPRT_GPU_ALLGATHER, 0, sent, received, count}, 1, stream);
}

static int add_message(ddprt_nccl_comm comm, ddprt_gpu_call message, cudaStream_t stream) {
    if (!grouped)
        comm->count = 0;
    grouped = comm;
    grouped_stream = stream;
    message.peer = comm->members ? comm->members[message.peer] : message.peer;
    comm->messages[comm->count++] = message;
    return 0;
}

static int add_send(const void *sent, size_t count, ddprt_nccl_dtype dtype, int peer, ddprt_nccl_comm comm,
                    cudaStream_t stream) {
    (void)dtype;
    return add_message(comm, (ddprt_gpu_call){DDPRT_GPU_SEND, peer, sent, NULL, count}, stream);
}

static int add_recv(void *received, size_t count, ddprt_nccl_dtype dtype, int peer, ddprt_nccl_comm comm,
                    cudaStream_t stream) {
    (void)dtype;
    return add_message(comm, (ddprt_gpu_call){DDPRT_GPU_RECV, peer, NULL, received, count}, stream);
}

ddprt_status ddprt_nccl_of_host(ddprt_nccl_comm *comm, const ddprt_gpu_group *group, const int *members,
                                int most_messages) {
    ddprt_nccl = (ddprt_nccl_library){.GetErrorString = get_error_string,
                                      .GetLastError = get_last_error,
                                      .GroupStart = group_start,
                                      .GroupEnd = group_end,
                                      .AllReduce = allreduce,
                                      .Broadcast = broadcast,
                                      .AllGather = allgather,
                                      .Send = add_send,
                                      .Recv = add_recv};
    *comm = malloc(sizeof **comm + sizeof(ddprt_gpu_call) * most_messages);
    DDPRT_TRY(ddprt_expect_memory(*comm));
    **comm = (struct ncclComm){.group = group, .members = members};
    return DDPRT_OK;
}
