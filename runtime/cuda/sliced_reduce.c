/* Reductions in which NCCL only moves bytes, because its own would round 16-bit sums at each hop and drop NaN from a
 * minimum. Each rank gets one slice from the others on its host, and combines it with a kernel. Ranks with the same
 * number on their hosts do the same with those results, and then the slices are handed out. So a value leaves a host
 * only as part of the host's sum. */
#include "cuda/combine.h"
#include "peers.h"

enum {
    SMALL_NBYTES = 1 << 18, /* up to this much in all, every rank takes everything: one exchange in place of two */
    VECTOR_NBYTES = 32      /* the most that the kernel loads at once */
};

/* Room in the inbox for a slice from each of several ranks. */
typedef struct {
    char *first;
    size_t stride_nbytes;
} slots;

/* The inbox as `count` slots, or more. */
static slots split_inbox(size_t count) {
    return (slots){ddprt_peers_inbox, DDPRT_INBOX_NBYTES / count / VECTOR_NBYTES * VECTOR_NBYTES};
}

static char *slot_at(slots of, size_t index) {
    return of.first + index * of.stride_nbytes;
}

static slots slots_from(slots of, size_t index) {
    return (slots){slot_at(of, index), of.stride_nbytes};
}

/* A mean's first level divides by the most ranks on a host, so that its results cannot overflow. */
static double divisor_within_host(const ddprt_peers *peers, const ddprt_call *call) {
    return call->op == DDPRT_MEAN ? peers->placement->most : 1;
}

static double divisor_between_hosts(const ddprt_peers *peers, const ddprt_call *call) {
    return call->op == DDPRT_MEAN ? (double)peers->size / peers->placement->most : 1;
}

/* Combines `own` with what the subset's other ranks have sent to their slots. */
static void combine(const ddprt_peers *peers, const ddprt_call *call, char *result, ddprt_span own, ddprt_subset among,
                    slots arrived, double divisor) {
    ddprt_contributions contributions = {.own = own.data,
                                         .inbox = arrived.first,
                                         .stride_nbytes = arrived.stride_nbytes,
                                         .count = own.nbytes / ddprt_dtype_nbytes(call->dtype),
                                         .rank = among.own,
                                         .size = among.size,
                                         .dtype = call->dtype,
                                         .divisor = divisor};
    if (own.nbytes)
        ddprt_cuda_combine(result, contributions, call->op, peers->stream);
}

static ddprt_status recv_from_all(ddprt_peers *peers, ddprt_subset among, slots into, size_t nbytes) {
    for (int i = 0; i < among.size; i++)
        DDPRT_TRY(ddprt_peers_recv(peers, (ddprt_span){slot_at(into, i), nbytes}, among.ranks[i]));
    return DDPRT_OK;
}

/* ---- allreduce and reduce ---- */

enum { TO_ALL = -1, TO_NONE = -2 };

/* One level of a reduction: `values` is cut into aligned slices for the first `slice_count` ranks of a subset. */
typedef struct {
    ddprt_subset among;
    ddprt_span values;
    int slice_count;
    int to; /* the subset's rank that gets the results, or one of the above */
    slots inbox;
    double divisor;
} level;

static ddprt_span slice_of(const level *of, size_t index) {
    size_t nbytes = of->values.nbytes, vectors = ddprt_round_up(nbytes, VECTOR_NBYTES) / VECTOR_NBYTES;
    size_t begin = ddprt_least(nbytes, vectors * index / of->slice_count * VECTOR_NBYTES);
    size_t end = ddprt_least(nbytes, vectors * (index + 1) / of->slice_count * VECTOR_NBYTES);
    return (ddprt_span){of->values.data + begin, end - begin};
}

/* Slices arrive aligned as this rank's own is, so that the kernel can load vectors from both. */
static slots aligned_like(slots inbox, const char *own) {
    return (slots){inbox.first + (uintptr_t)own % VECTOR_NBYTES, inbox.stride_nbytes};
}

/* Sets `result` to where this rank's slice has been combined. A reduce leaves the other ranks' tensors as they were. */
static ddprt_status combine_slices(ddprt_span *result, ddprt_peers *peers, const ddprt_call *call, const level *at) {
    ddprt_span own = slice_of(at, at->among.own);
    slots arrived = aligned_like(at->inbox, own.data);
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int i = 0; i < at->among.size; i++)
        DDPRT_TRY(ddprt_peers_send(peers, slice_of(at, i), at->among.ranks[i]));
    DDPRT_TRY(recv_from_all(peers, at->among, arrived, own.nbytes));
    DDPRT_TRY(ddprt_peers_end());
    bool is_in_place = at->to == TO_ALL || at->to == at->among.own;
    *result = (ddprt_span){is_in_place ? own.data : slot_at(arrived, at->among.own), own.nbytes};
    combine(peers, call, result->data, own, at->among, arrived, at->divisor);
    return DDPRT_OK;
}

static ddprt_status hand_out(ddprt_peers *peers, const level *at, ddprt_span result) {
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int i = 0; i < at->among.size; i++) {
        if (at->to == TO_ALL || at->to == i)
            DDPRT_TRY(ddprt_peers_send(peers, result, at->among.ranks[i]));
        if (at->to == TO_ALL || at->to == at->among.own)
            DDPRT_TRY(ddprt_peers_recv(peers, slice_of(at, i), at->among.ranks[i]));
    }
    return ddprt_peers_end();
}

static int root_within_host(const ddprt_peers *peers, const ddprt_call *call) {
    if (call->kind == DDPRT_CALL_ALLREDUCE)
        return TO_ALL;
    for (int i = 0; i < peers->host.size; i++)
        if (peers->host.ranks[i] == call->root)
            return i;
    return TO_NONE;
}

/* Only as many ranks of a host take a slice as the smallest host has, so that each has a counterpart everywhere. */
static ddprt_status reduce_round(ddprt_peers *peers, const ddprt_call *call, ddprt_span values, slots inbox) {
    const ddprt_placement *placement = peers->placement;
    level within = {
        peers->host, values, placement->fewest, root_within_host(peers, call), inbox, divisor_within_host(peers, call)};
    ddprt_span partial, result;
    DDPRT_TRY(combine_slices(&partial, peers, call, &within));
    if (placement->host_count > 1 && partial.nbytes) {
        size_t each_nbytes = ddprt_round_up(inbox.stride_nbytes / placement->host_count + 1, VECTOR_NBYTES);
        level between = {peers->same_numbered,
                         partial,
                         placement->host_count,
                         within.to == TO_ALL ? TO_ALL : placement->host_of[call->root],
                         {slot_at(inbox, placement->most), each_nbytes},
                         divisor_between_hosts(peers, call)};
        DDPRT_TRY(combine_slices(&result, peers, call, &between));
        DDPRT_TRY(hand_out(peers, &between, result));
    }
    return hand_out(peers, &within, partial);
}

static ddprt_status reduce_small(ddprt_peers *peers, const ddprt_call *call, ddprt_span values) {
    slots arrived = aligned_like(split_inbox(peers->size), values.data);
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int rank = 0; rank < peers->size; rank++)
        DDPRT_TRY(ddprt_peers_send(peers, values, rank));
    DDPRT_TRY(recv_from_all(peers, peers->host, arrived, values.nbytes));
    DDPRT_TRY(ddprt_peers_end());
    combine(peers, call, values.data, values, peers->host, arrived, divisor_within_host(peers, call));
    return DDPRT_OK;
}

ddprt_status ddprt_peers_reduce_in_slices(ddprt_peers *peers, const ddprt_call *call) {
    const ddprt_placement *placement = peers->placement;
    size_t nbytes = ddprt_call_sent_nbytes(call);
    /* That way sends more, unless there are two ranks. */
    if (call->kind == DDPRT_CALL_ALLREDUCE && nbytes * peers->size <= SMALL_NBYTES &&
        (peers->is_on_one_host || peers->size == 2))
        return reduce_small(peers, call, (ddprt_span){call->received, nbytes});
    /* The second level takes one slot more, and its rounding up a little of another. */
    slots inbox = split_inbox(placement->most + (placement->host_count > 1 ? 2 : 0));
    size_t most = (inbox.stride_nbytes - VECTOR_NBYTES) * placement->fewest;
    for (size_t offset = 0; offset < nbytes; offset += most) {
        ddprt_span values = {(char *)call->received + offset, ddprt_least(most, nbytes - offset)};
        DDPRT_TRY(reduce_round(peers, call, values, inbox));
    }
    return DDPRT_OK;
}

/* ---- reduce_scatter: a share is combined by its rank's counterpart on each host, and then by that rank ---- */

static bool is_combined_here(const ddprt_peers *peers, int position) {
    return ddprt_peers_number_at(peers, position) % peers->host.size == peers->host.own;
}

/* Moves the shares into `room`, unless NCCL will find them aligned where they are. */
static void align_shares(ddprt_peers *peers, slots room) {
    bool are_aligned = true;
    for (int rank = 0; rank < peers->size; rank++) {
        ddprt_span share = peers->sent[rank];
        are_aligned = are_aligned && (!share.nbytes || (uintptr_t)share.data % DDPRT_ALIGNED_NBYTES == 0);
        peers->received[rank] = (ddprt_span){slot_at(room, rank), share.nbytes};
    }
    if (are_aligned)
        return;
    ddprt_cuda_copy_spans(peers->received, peers->sent, peers->size, peers->stream);
    for (int rank = 0; rank < peers->size; rank++)
        peers->sent[rank] = peers->received[rank];
}

/* Replaces each share that this rank combines by its host's result. Its own goes to `own_result`. */
static ddprt_status scatter_within_host(ddprt_peers *peers, const ddprt_call *call, char *own_result, slots room) {
    const int *ranks = peers->placement->ranks;
    ddprt_subset host = peers->host;
    slots next = room;
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int position = 0; position < peers->size; position++) {
        ddprt_span share = peers->sent[ranks[position]];
        DDPRT_TRY(ddprt_peers_send(peers, share, host.ranks[ddprt_peers_number_at(peers, position) % host.size]));
        if (!is_combined_here(peers, position))
            continue;
        DDPRT_TRY(recv_from_all(peers, host, next, share.nbytes));
        next = slots_from(next, host.size);
    }
    DDPRT_TRY(ddprt_peers_end());
    for (int position = 0; position < peers->size; position++) {
        if (!is_combined_here(peers, position))
            continue;
        ddprt_span *share = &peers->sent[ranks[position]];
        char *result = ranks[position] == peers->rank ? own_result : slot_at(room, host.own);
        combine(peers, call, result, *share, host, room, divisor_within_host(peers, call));
        share->data = result;
        room = slots_from(room, host.size);
    }
    return DDPRT_OK;
}

static ddprt_status scatter_between_hosts(ddprt_peers *peers, const ddprt_call *call, slots room) {
    ddprt_span own = peers->sent[peers->rank];
    DDPRT_TRY(ddprt_peers_begin(peers));
    for (int position = 0; position < peers->size; position++) {
        int rank = peers->placement->ranks[position];
        if (is_combined_here(peers, position))
            DDPRT_TRY(ddprt_peers_send(peers, peers->sent[rank], rank));
    }
    DDPRT_TRY(recv_from_all(peers, peers->same_numbered, room, own.nbytes));
    DDPRT_TRY(ddprt_peers_end());
    combine(peers, call, own.data, own, peers->same_numbered, room, divisor_between_hosts(peers, call));
    return DDPRT_OK;
}

ddprt_status ddprt_peers_reduce_scatter(ddprt_peers *peers, const ddprt_call *call) {
    const ddprt_placement *placement = peers->placement;
    size_t size = peers->size, hosts = placement->host_count, own_nbytes = ddprt_call_received_nbytes(call);
    /* A slot for each aligned share, and then one for each that arrives. Unequal hosts make some ranks get more. */
    size_t extra = placement->fewest == placement->most ? 0 : hosts * placement->most;
    slots inbox = split_inbox(2 * size + extra);
    size_t most = inbox.stride_nbytes;
    for (size_t offset = 0; ddprt_call_slice_shares(peers->sent, call, offset, most); offset += most) {
        align_shares(peers, inbox);
        char *result = (char *)call->received + ddprt_least(offset, own_nbytes);
        DDPRT_TRY(scatter_within_host(peers, call, result, slots_from(inbox, size)));
        if (hosts > 1) /* the aligned shares have been read by now */
            DDPRT_TRY(scatter_between_hosts(peers, call, inbox));
    }
    return DDPRT_OK;
}
