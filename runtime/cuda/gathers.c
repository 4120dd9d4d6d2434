/* Broadcasts and allgathers, in which each share reaches another host once. */
#include "cuda/combine.h"
#include "peers.h"

static ddprt_status send_to_host(ddprt_peers *peers, ddprt_span share) {
    for (int i = 0; i < peers->host.size; i++)
        DDPRT_TRY(ddprt_peers_send(peers, share, peers->host.ranks[i]));
    return DDPRT_OK;
}

/* With only sends and receives: a share goes to its rank's host and counterparts, and those then pass it on. */
static ddprt_status spread_in_messages(ddprt_peers *peers, const ddprt_span *shares) {
    const ddprt_placement *placement = peers->placement;
    int host = placement->host_of[peers->rank];
    DDPRT_TRY(ddprt_peers_begin(peers));
    DDPRT_TRY(send_to_host(peers, shares[peers->rank]));
    for (int other = 0; other < placement->host_count; other++)
        DDPRT_TRY(ddprt_peers_send(peers, shares[peers->rank], peers->same_numbered.ranks[other]));
    for (int position = 0; position < peers->size; position++) {
        int rank = placement->ranks[position], number = ddprt_peers_number_at(peers, position);
        if (placement->host_of[rank] == host || ddprt_peers_counterpart(peers, host, number) == peers->rank)
            DDPRT_TRY(ddprt_peers_recv(peers, shares[rank], rank));
    }
    DDPRT_TRY(ddprt_peers_end());
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int position = 0; position < peers->size; position++) {
        int rank = placement->ranks[position];
        int holder = ddprt_peers_counterpart(peers, host, ddprt_peers_number_at(peers, position));
        if (placement->host_of[rank] != host)
            DDPRT_TRY(holder == peers->rank ? send_to_host(peers, shares[rank])
                                            : ddprt_peers_recv(peers, shares[rank], holder));
    }
    return ddprt_peers_end();
}

/* Fills shares[r], on every rank, with what rank r has there. */
static ddprt_status spread(ddprt_peers *peers, const ddprt_span *shares) {
    if (peers->is_subgroup)
        return spread_in_messages(peers, shares);
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int rank = 0; rank < peers->size; rank++)
        if (shares[rank].nbytes)
            DDPRT_NCCL_TRY(ddprt_nccl.Broadcast(shares[rank].data, shares[rank].data, shares[rank].nbytes,
                                                DDPRT_NCCL_U8, rank, peers->nccl, ddprt_peers_stream(peers)),
                           "ncclBroadcast");
    return ddprt_peers_end();
}

ddprt_status ddprt_peers_broadcast(ddprt_peers *peers, const ddprt_call *call) {
    for (int rank = 0; rank < peers->size; rank++)
        peers->received[rank] = (ddprt_span){call->received, rank == call->root ? ddprt_call_sent_nbytes(call) : 0};
    return spread(peers, peers->received);
}

static ddprt_status gather(ddprt_peers *peers, void *all, const void *own, size_t nbytes) {
    DDPRT_TRY(ddprt_peers_begin(peers));
    DDPRT_NCCL_TRY(ddprt_nccl.AllGather(own, all, nbytes, DDPRT_NCCL_U8, peers->nccl, ddprt_peers_stream(peers)),
                   "ncclAllGather");
    return ddprt_peers_end();
}

/* It looks at no address, since all ranks must decide alike. */
bool ddprt_peers_gather_in_place(const ddprt_peers *peers, const ddprt_call *call) {
    for (int rank = 0; rank < peers->size; rank++)
        if (call->received_counts[rank] != call->sent_count)
            return false;
    size_t nbytes = call->sent_count * ddprt_dtype_nbytes(call->wire == DDPRT_F32 ? call->dtype : call->wire);
    return !peers->is_subgroup && nbytes % DDPRT_ALIGNED_NBYTES == 0;
}

/* Gathers through the inbox, where every piece is aligned. `pieces` says where they belong, and this rank's own is at
 * `own`. Pieces of much the same size are padded to the longest, and others are broadcast one by one. */
static ddprt_status gather_pieces(ddprt_peers *peers, const ddprt_span *pieces, const char *own) {
    size_t size = peers->size, stride = 0, total = 0;
    for (size_t rank = 0; rank < size; rank++) {
        size_t padded = ddprt_round_up(pieces[rank].nbytes, DDPRT_ALIGNED_NBYTES);
        stride = padded > stride ? padded : stride;
        total += padded;
    }
    ddprt_span *slots = peers->sent;
    for (size_t rank = 0; rank < size; rank++)
        slots[rank] = (ddprt_span){ddprt_peers_inbox + rank * stride, pieces[rank].nbytes};
    ddprt_span mine = slots[peers->rank];
    if (mine.nbytes)
        DDPRT_CUDA_TRY(
            cudaMemcpyAsync(mine.data, own, mine.nbytes, cudaMemcpyDeviceToDevice, ddprt_peers_stream(peers)),
            "copying this rank's share");
    bool is_even = stride * size <= total + total / 8 + size * 4 * DDPRT_ALIGNED_NBYTES;
    DDPRT_TRY(is_even && !peers->is_subgroup ? gather(peers, ddprt_peers_inbox, mine.data, stride)
                                             : spread(peers, slots));
    ddprt_cuda_copy_spans(pieces, slots, peers->size, peers->stream);
    return DDPRT_OK;
}

ddprt_status ddprt_peers_allgather(ddprt_peers *peers, const ddprt_call *call) {
    size_t own_nbytes = ddprt_call_sent_nbytes(call);
    if (ddprt_peers_gather_in_place(peers, call))
        return gather(peers, call->received, call->sent, own_nbytes);
    size_t most = (size_t)DDPRT_INBOX_NBYTES / peers->size / DDPRT_ALIGNED_NBYTES * DDPRT_ALIGNED_NBYTES;
    ddprt_call whole = *call;
    whole.sent = call->received;
    whole.sent_counts = call->received_counts;
    for (size_t offset = 0; ddprt_call_slice_shares(peers->received, &whole, offset, most); offset += most)
        DDPRT_TRY(gather_pieces(peers, peers->received, (const char *)call->sent + ddprt_least(offset, own_nbytes)));
    return DDPRT_OK;
}
