/* Collectives as NCCL calls. All but f32 sums move plain bytes. */
#include "cuda/combine.h"
#include "peers.h"

/* A failure inside a group leaves it open, but it also ends the job. */
ddprt_status ddprt_peers_begin(ddprt_peers *peers) {
    const int32_t *flag = peers->flag_to_send;
    peers->flag_to_send = NULL;
    DDPRT_NCCL_TRY(ddprt_nccl.GroupStart(), "ncclGroupStart");
    if (flag)
        DDPRT_NCCL_TRY(ddprt_nccl.AllReduce(flag, peers->flag_received, 1, DDPRT_NCCL_I32, DDPRT_NCCL_MAX, peers->nccl,
                                            ddprt_peers_stream(peers)),
                       "ncclAllReduce");
    return DDPRT_OK;
}

ddprt_status ddprt_peers_end(void) {
    return ddprt_nccl_status(ddprt_nccl.GroupEnd(), "ncclGroupEnd");
}

ddprt_status ddprt_peers_send(ddprt_peers *peers, ddprt_span sent, int to) {
    if (to == peers->rank || !sent.nbytes)
        return DDPRT_OK;
    return ddprt_nccl_status(
        ddprt_nccl.Send(sent.data, sent.nbytes, DDPRT_NCCL_U8, to, peers->nccl, ddprt_peers_stream(peers)), "ncclSend");
}

ddprt_status ddprt_peers_recv(ddprt_peers *peers, ddprt_span received, int from) {
    if (from == peers->rank || !received.nbytes)
        return DDPRT_OK;
    return ddprt_nccl_status(
        ddprt_nccl.Recv(received.data, received.nbytes, DDPRT_NCCL_U8, from, peers->nccl, ddprt_peers_stream(peers)),
        "ncclRecv");
}

static bool suits_nccl(const ddprt_peers *peers, const ddprt_call *call) {
    return !peers->is_subgroup && ddprt_call_suits_nccl(call);
}

bool ddprt_peers_need_inbox(const ddprt_peers *peers, const ddprt_call *call) {
    switch (call->kind) {
    case DDPRT_CALL_SENDRECV: return false;
    case DDPRT_CALL_BROADCAST:
    case DDPRT_CALL_ALLTOALL: return peers->is_subgroup; /* for the flag */
    case DDPRT_CALL_ALLGATHER: return !ddprt_peers_gather_in_place(peers, call);
    default: return !suits_nccl(peers, call);
    }
}

ddprt_status ddprt_peers_take_max(ddprt_peers *peers, int32_t *value) {
    if (!peers->is_subgroup)
        return ddprt_nccl_status(ddprt_nccl.AllReduce(value, value, 1, DDPRT_NCCL_I32, DDPRT_NCCL_MAX, peers->nccl,
                                                      ddprt_peers_stream(peers)),
                                 "ncclAllReduce");
    ddprt_call call = ddprt_call_of_max(value, DDPRT_I32, 1);
    return ddprt_peers_reduce_in_slices(peers, &call);
}

/* A mean is a sum too: ncclAvg multiplies by a rounded 1 / size, and rules out the sums that a switch makes. */
static ddprt_status allreduce(ddprt_peers *peers, const ddprt_call *call) {
    if (!suits_nccl(peers, call))
        return ddprt_peers_reduce_in_slices(peers, call);
    ddprt_divisors by = ddprt_divisors_of_mean(call->op == DDPRT_MEAN ? peers->size : 1);
    if (by.before != 1)
        ddprt_cuda_divide(call->received, by.before, call->sent_count, peers->stream);
    DDPRT_TRY(ddprt_peers_begin(peers));
    DDPRT_NCCL_TRY(ddprt_nccl.AllReduce(call->sent, call->received, call->sent_count, DDPRT_NCCL_F32, DDPRT_NCCL_SUM,
                                        peers->nccl, ddprt_peers_stream(peers)),
                   "ncclAllReduce");
    DDPRT_TRY(ddprt_peers_end());
    if (by.after != 1)
        ddprt_cuda_divide(call->received, by.after, call->sent_count, peers->stream);
    return DDPRT_OK;
}

static ddprt_status alltoall(ddprt_peers *peers, const ddprt_call *call) {
    ddprt_call_lay_out(peers->received, peers->sent, call);
    ddprt_span own = peers->sent[peers->rank];
    if (own.nbytes)
        DDPRT_CUDA_TRY(cudaMemcpyAsync(peers->received[peers->rank].data, own.data, own.nbytes,
                                       cudaMemcpyDeviceToDevice, ddprt_peers_stream(peers)),
                       "copying this rank's share");
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int peer = 0; peer < peers->size; peer++) {
        DDPRT_TRY(ddprt_peers_send(peers, peers->sent[peer], peer));
        DDPRT_TRY(ddprt_peers_recv(peers, peers->received[peer], peer));
    }
    return ddprt_peers_end();
}

ddprt_status ddprt_peers_move(ddprt_peers *peers, const ddprt_call *call) {
    if (call->wire != DDPRT_F32)
        return ddprt_peers_move_narrowed(peers, call);
    switch (call->kind) {
    case DDPRT_CALL_ALLREDUCE: return allreduce(peers, call);
    case DDPRT_CALL_BROADCAST: return ddprt_peers_broadcast(peers, call);
    case DDPRT_CALL_ALLGATHER: return ddprt_peers_allgather(peers, call);
    case DDPRT_CALL_ALLTOALL: return alltoall(peers, call);
    case DDPRT_CALL_REDUCE_SCATTER: return ddprt_peers_reduce_scatter(peers, call);
    default: return ddprt_peers_reduce_in_slices(peers, call);
    }
}

/* The flag is not reduced in place: that could write a 0 over one that a later bucket has just raised. */
ddprt_status ddprt_peers_launch(ddprt_peers *peers, const ddprt_call *call, int32_t *flag) {
    DDPRT_TRY(ddprt_peers_reserve(peers, call));
    /* A host launches each collective by itself, so there the flag cannot join one. */
    peers->flag_to_send = ddprt_cuda_host ? NULL : flag;
    if (flag && ddprt_cuda_host) {
        DDPRT_CUDA_TRY(cudaMemcpyAsync(peers->flag_received, flag, sizeof *flag, cudaMemcpyDeviceToDevice,
                                       ddprt_peers_stream(peers)),
                       "copying the flag");
        DDPRT_TRY(ddprt_peers_take_max(peers, peers->flag_received));
    }
    /* Only in an alltoall can one rank have nothing to move while others have. */
    if (call->sent_count || call->received_count || call->kind == DDPRT_CALL_ALLTOALL)
        DDPRT_TRY(ddprt_peers_move(peers, call));
    if (peers->flag_to_send) {
        DDPRT_TRY(ddprt_peers_begin(peers));
        DDPRT_TRY(ddprt_peers_end());
    }
    if (flag)
        ddprt_cuda_raise_if(flag, peers->flag_received, peers->stream);
    return ddprt_cuda_status(ddprt_peers_queue(peers)->failure, "a collective's kernel");
}
