/* What the collectives of network.h are made from: exchanges within a team of ranks. */
#pragma once

#include <string.h>

#include "comm/network.h"

/* One call's teams and lists. A node is a host; but where all ranks are on one host, each is a node by itself. */
typedef struct {
    const ddprt_call *call;
    const ddprt_network *network;
    const ddprt_placement *placement;
    bool is_flat; /* every node has one rank */
    int node_count, node;
    ddprt_team host;   /* this node's ranks */
    ddprt_team across; /* empty if some host has no rank with this one's number */
    ddprt_team all;
    /* Each has room for an entry for every rank. An exchange empties the first two. */
    ddprt_span *received, *sent, *blocks, *pieces;
    const void **sources;
} ddprt_collective;

/* A team of up to this many exchanges directly. In a larger one, small blocks are relayed, so that a rank sends at most
 * 3 log4(size) messages. */
enum { DDPRT_RADIX = 4, DDPRT_MOST_RELAYED_NBYTES = 2 << 10 };

ddprt_status ddprt_collective_open(ddprt_collective *of, const ddprt_network *network, const ddprt_call *call);

/* Where a node's ranks begin in the placement's `ranks`. */
static inline int ddprt_node_start(const ddprt_collective *of, int node) {
    return of->is_flat ? node : of->placement->starts[node];
}

static inline int ddprt_node_of(const ddprt_collective *of, int rank) {
    return of->is_flat ? rank : of->placement->host_of[rank];
}

static inline void ddprt_span_copy(ddprt_span to, const void *from) {
    if (to.nbytes && to.data != from)
        memcpy(to.data, from, to.nbytes); // NOLINT(clang-analyzer-core.NonNullParamChecker): only empty spans are NULL
}

/* Starts to move `sent` and `received`, but for this rank's own entries. */
ddprt_status ddprt_team_start(const ddprt_collective *of, int slot, const ddprt_team *team, ddprt_pattern pattern,
                              size_t longest);
/* These two move them by the best way for their size, and wait. No span is over `longest`, on any member. */
ddprt_status ddprt_team_exchange(const ddprt_collective *of, const ddprt_team *team, ddprt_pattern pattern,
                                 size_t longest);
ddprt_status ddprt_team_exchange_pairs(const ddprt_collective *of, const ddprt_team *team);
/* Fills in every member's entry of `received` from its own. Meanwhile the `count` values in `largest`, of which there
 * may be none, become the members' maximum. They lead each message, so they arrive even if the blocks do not match. */
ddprt_status ddprt_team_relay_allgather(const ddprt_collective *of, const ddprt_team *team, int64_t *largest,
                                        size_t count);
ddprt_status ddprt_team_broadcast(const ddprt_collective *of, const ddprt_team *team, ddprt_span all, int root);

/* Whether an all-to-all is relayed, and how many hops the blocks of one member then make in all. */
bool ddprt_team_relays(int size, size_t longest);
int ddprt_team_relay_hops(int size);

/* ---- Reductions (reduce.c) ---- */

ddprt_status ddprt_collective_reduce(const ddprt_collective *of);
/* Whether each member of an all-reduce takes all the others' values: one round trip in place of two. */
bool ddprt_allreduce_takes_all(size_t nbytes, int size);
/* All that a reduction of `nbytes` a rank sends between hosts. */
double ddprt_reduction_crossing_nbytes(ddprt_call_kind kind, size_t nbytes, int host_count);
