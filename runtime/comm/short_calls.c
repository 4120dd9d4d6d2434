/* The collectives and hooks of ddprt.h, which take no ddprt_call_info. */
#include <ddprt_embed.h>

#include "error.h"

static ddprt_call_info info;

void ddprt_job_set_checked(bool compare_calls) {
    info.is_unchecked = !compare_calls;
}

ddprt_status ddprt_comm_split(ddprt_comm **part, ddprt_comm *comm, int color, int key) {
    ddprt_work *work;
    DDPRT_TRY(ddprt_comm_split_with(&work, comm, &info, color, key));
    ddprt_status status = ddprt_work_wait(work);
    *part = ddprt_work_group(work);
    ddprt_work_free(work);
    return status;
}

ddprt_status ddprt_comm_barrier(ddprt_work **work, ddprt_comm *comm) {
    return ddprt_comm_barrier_with(work, comm, &info);
}

ddprt_status ddprt_comm_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, ddprt_reduction op) {
    return ddprt_comm_allreduce_with(work, comm, &info, x, op);
}

ddprt_status ddprt_comm_reduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, ddprt_reduction op, int root) {
    return ddprt_comm_reduce_with(work, comm, &info, x, op, root);
}

ddprt_status ddprt_comm_broadcast(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, int root) {
    return ddprt_comm_broadcast_with(work, comm, &info, x, root);
}

ddprt_status ddprt_comm_allgather(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *all, const ddprt_tensor *mine,
                                  const size_t *counts) {
    return ddprt_comm_allgather_with(work, comm, &info, all, mine, counts);
}

ddprt_status ddprt_comm_reduce_scatter(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *mine, const ddprt_tensor *all,
                                       const size_t *counts, ddprt_reduction op) {
    return ddprt_comm_reduce_scatter_with(work, comm, &info, mine, all, counts, op);
}

ddprt_status ddprt_comm_alltoall(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *received,
                                 const size_t *received_counts, const ddprt_tensor *sent, const size_t *sent_counts) {
    return ddprt_comm_alltoall_with(work, comm, &info, received, received_counts, sent, sent_counts);
}

ddprt_status ddprt_comm_sendrecv(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *received, int from,
                                 const ddprt_tensor *sent, int to) {
    return ddprt_comm_sendrecv_with(work, comm, &info, received, from, sent, to);
}

ddprt_status ddprt_hook_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    return ddprt_comm_allreduce(work, comm, buffer, DDPRT_MEAN);
}

ddprt_status ddprt_hook_fp16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    DDPRT_TRY(ddprt_comm_with_wire(&comm, comm, DDPRT_F16));
    return ddprt_hook_allreduce(work, comm, buffer);
}

ddprt_status ddprt_hook_bf16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    DDPRT_TRY(ddprt_comm_with_wire(&comm, comm, DDPRT_BF16));
    return ddprt_hook_allreduce(work, comm, buffer);
}
