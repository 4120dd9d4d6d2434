/* The GPUs of one communicator, connected by NCCL, and the collectives between them. */
#pragma once

#include "comm/placement.h"
#include "nccl_library.h"

/* NCCL copies 16 bytes at a time only between addresses that are so aligned, and otherwise one element at a time. */
enum { DDPRT_ALIGNED_NBYTES = 16, DDPRT_INBOX_NBYTES = 32 << 20 };

/* Some of a communicator's ranks, of which this one is ranks[own]. */
typedef struct {
    const int *ranks;
    int size, own;
} ddprt_subset;

struct ddprt_peers {
    ddprt_nccl_comm nccl;
    int rank, size;
    bool is_subgroup;     /* of a host's communicator, so that it has sends and receives but no collectives */
    ddprt_stream *stream; /* the communication stream, which all communicators share */
    ddprt_peers *next;
    /* Ranks that each have a host to themselves gain nothing from two levels, so `placement` puts them all on one. */
    ddprt_placement *placement;
    bool is_on_one_host;
    ddprt_subset host;          /* the ranks on this one's host */
    ddprt_subset same_numbered; /* its counterpart on each host: see ddprt_peers_counterpart */
    /* The flag of the collective being launched, until it has been sent; and the buffer for the ranks' maximum. */
    const int32_t *flag_to_send;
    int32_t *flag_received;
    ddprt_span *received, *sent; /* room for an entry a rank */
    ddprt_span spans[];
};

static inline ddprt_cuda_queue *ddprt_peers_queue(const ddprt_peers *peers) {
    return peers->stream->native;
}

static inline cudaStream_t ddprt_peers_stream(const ddprt_peers *peers) {
    return ddprt_peers_queue(peers)->stream;
}

static inline size_t ddprt_round_up(size_t nbytes, size_t unit) {
    return (nbytes + unit - 1) / unit * unit;
}

/* The rank on `host` that stands in for the `number`th rank of any host. It is that rank itself on its own. */
static inline int ddprt_peers_counterpart(const ddprt_peers *peers, int host, int number) {
    const ddprt_placement *placement = peers->placement;
    return placement->ranks[placement->starts[host] + number % ddprt_placement_ranks_on(placement, host)];
}

/* The number on its host of the rank at `position` in the placement's `ranks`. */
static inline int ddprt_peers_number_at(const ddprt_peers *peers, int position) {
    const ddprt_placement *placement = peers->placement;
    return position - placement->starts[placement->host_of[placement->ranks[position]]];
}

/* ---- Scratch (scratch.c). The communication stream runs one call at a time, so all share it. ---- */

extern char *ddprt_peers_inbox;
extern ddprt_span ddprt_peers_halves;

/* Takes the scratch that the call needs. */
ddprt_status ddprt_peers_reserve(const ddprt_peers *peers, const ddprt_call *call);
bool ddprt_peers_need_inbox(const ddprt_peers *peers, const ddprt_call *call);
size_t ddprt_peers_halves_nbytes(const ddprt_call *call);

/* ---- Groups (collectives.c) ---- */

/* All ranks begin and end a collective's first group, even with nothing to move, because the flag joins it. */
ddprt_status ddprt_peers_begin(ddprt_peers *peers);
ddprt_status ddprt_peers_end(void);
/* These leave out an empty span, and this rank. Two ranks' messages pair up in the order in which they are added. */
ddprt_status ddprt_peers_send(ddprt_peers *peers, ddprt_span sent, int to);
ddprt_status ddprt_peers_recv(ddprt_peers *peers, ddprt_span received, int from);

/* ---- Collectives ---- */

/* Replaces one value by the ranks' largest. */
ddprt_status ddprt_peers_take_max(ddprt_peers *peers, int32_t *value);
/* An allreduce or a reduce, of any dtype, with our own arithmetic. */
ddprt_status ddprt_peers_reduce_in_slices(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_reduce_scatter(ddprt_peers *peers, const ddprt_call *call);
/* Whether an allgather can go straight from tensor to tensor. */
bool ddprt_peers_gather_in_place(const ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_allgather(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_broadcast(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_move(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_move_narrowed(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_launch(ddprt_peers *peers, const ddprt_call *call, int32_t *flag);
/* A send and a recv as one group. Either may be empty. */
ddprt_status ddprt_peers_sendrecv(ddprt_peers *peers, const ddprt_call *send, const ddprt_call *recv);
