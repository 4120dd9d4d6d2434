#include "comm/traffic.h"

#include "comm/comm.h"
#include "comm/teams.h"

static uint64_t nbytes_on_link(const ddprt_call *call, uint64_t payload) {
    uint64_t size = call->group.size;
    switch (call->kind) {
    case DDPRT_CALL_ALLREDUCE: return 2 * payload * (size - 1) / size;
    case DDPRT_CALL_ALLGATHER: return payload * (size - 1);
    case DDPRT_CALL_REDUCE_SCATTER:
    case DDPRT_CALL_ALLTOALL: return payload * (size - 1) / size;
    default: return size > 1 ? payload : 0;
    }
}

static double wire_nbytes(const ddprt_call *call, size_t count) {
    return (double)(count * ddprt_dtype_nbytes(call->dtype == DDPRT_F32 ? call->wire : call->dtype));
}

/* What an alltoall or a send takes from this rank straight to ranks on other hosts. */
static double sent_elsewhere(const ddprt_work *work, const ddprt_placement *placement) {
    const ddprt_call *call = &work->call;
    int host = placement->host_of[call->group.rank], to = work->label.to;
    if (call->kind == DDPRT_CALL_SENDRECV)
        return to != DDPRT_NO_RANK && placement->host_of[to] != host ? wire_nbytes(call, call->sent_count) : 0;
    size_t count = 0;
    for (int rank = 0; rank < call->group.size; rank++)
        count += placement->host_of[rank] != host ? call->sent_counts[rank] : 0;
    return wire_nbytes(call, count);
}

/* This rank's share of all the bytes that cross between hosts. The shares of a collective's ranks add up to them. */
static double share_of_crossing(const ddprt_work *work, const ddprt_placement *placement) {
    const ddprt_call *call = &work->call;
    double others = placement->host_count - 1, size = call->group.size;
    double over_nccl = ddprt_work_crossings_over_nccl(work, placement);
    if (over_nccl > 0)
        return over_nccl * wire_nbytes(call, call->received_count) / size;
    switch (call->kind) {
    case DDPRT_CALL_ALLTOALL:
    case DDPRT_CALL_SENDRECV: return sent_elsewhere(work, placement);
    case DDPRT_CALL_ALLGATHER: return others * wire_nbytes(call, call->received_count) / size;
    case DDPRT_CALL_BROADCAST: return others * wire_nbytes(call, call->sent_count) / size;
    default:
        return ddprt_reduction_crossing_nbytes(call->kind, work->label.payload_nbytes, placement->host_count) / size;
    }
}

/* Scaled so that its mean over the root's ranks is the mean over its hosts. */
static uint64_t nbytes_out_of_host(const ddprt_work *work) {
    const ddprt_placement *placement = ddprt_comm_placement(work->call.comm);
    if (!placement || placement->host_count == 1)
        return 0;
    const ddprt_placement *all = ddprt_comm_placement(&work->root->comm);
    return (uint64_t)(share_of_crossing(work, placement) * all->size / all->host_count + 0.5);
}

void ddprt_traffic_add(const ddprt_work *work) {
    const ddprt_call *call = &work->call;
    ddprt_traffic *traffic = &work->root->traffic;
    traffic->collectives++;
    if (work->label.is_overhead)
        return;
    traffic->payload_nbytes += work->label.payload_nbytes;
    traffic->link_nbytes += nbytes_on_link(call, work->label.payload_nbytes);
    traffic->host_nbytes += nbytes_out_of_host(work);
    traffic->world_collectives += call->kind != DDPRT_CALL_SENDRECV && call->group.size == work->root->comm.group.size;
}
