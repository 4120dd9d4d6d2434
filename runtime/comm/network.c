/* The collectives that only move values. Between hosts, the first rank of each moves them for the others. */
#include <string.h>

#include "comm/teams.h"

/* With up to this many ranks, an all-to-all's direct messages cost less than finding out whether it is small. */
enum { MOST_DIRECT_RANKS = 8 };

static ddprt_status broadcast(const ddprt_collective *of) {
    const ddprt_call *call = of->call;
    ddprt_span all = {call->received, ddprt_call_received_nbytes(call)};
    int source = ddprt_node_of(of, call->root), root = 0;
    while (of->node == source && of->host.ranks[root] != call->root)
        root++;
    if (root != 0)
        DDPRT_TRY(ddprt_team_broadcast(of, &of->host, all, root));
    if (of->host.index == 0)
        DDPRT_TRY(ddprt_team_broadcast(of, &of->across, all, source));
    return root == 0 ? ddprt_team_broadcast(of, &of->host, all, 0) : DDPRT_OK;
}

/* `blocks` has every rank's share, in the order of the placement's `ranks` and end to end. */
static ddprt_status gather_on_host(const ddprt_collective *of) {
    const ddprt_span *shares = of->blocks + ddprt_node_start(of, of->node);
    ddprt_span_copy(shares[of->host.index], of->call->sent);
    if (of->host.size == 1)
        return DDPRT_OK;
    if (of->host.index == 0)
        memcpy(of->received, shares, of->host.size * sizeof *shares);
    else
        of->sent[0] = shares[of->host.index];
    return ddprt_team_exchange_pairs(of, &of->host);
}

static ddprt_status gather_across(const ddprt_collective *of) {
    size_t longest = 0;
    for (int node = 0; node < of->node_count; node++) {
        ddprt_span first = of->blocks[ddprt_node_start(of, node)],
                   last = of->blocks[ddprt_node_start(of, node + 1) - 1];
        of->received[node] = (ddprt_span){first.data, last.data + last.nbytes - first.data};
        longest = of->received[node].nbytes > longest ? of->received[node].nbytes : longest;
    }
    for (int node = 0; node < of->node_count; node++)
        of->sent[node] = of->received[of->node];
    return ddprt_team_exchange(of, &of->across, DDPRT_ALL_GATHER, longest);
}

static ddprt_status gather_by_host(const ddprt_collective *of, char *all) {
    const ddprt_call *call = of->call;
    char *next = all;
    for (int i = 0; i < call->group.size; i++) {
        size_t nbytes = call->received_counts[of->placement->ranks[i]] * ddprt_dtype_nbytes(call->dtype);
        of->blocks[i] = (ddprt_span){next, nbytes};
        next += nbytes;
    }
    DDPRT_TRY(gather_on_host(of));
    if (of->host.index == 0)
        DDPRT_TRY(gather_across(of));
    return ddprt_team_broadcast(of, &of->host, (ddprt_span){all, next - all}, 0);
}

static ddprt_status allgather(const ddprt_collective *of) {
    const ddprt_call *call = of->call;
    const int *ranks = of->placement->ranks;
    if (!call->received_count)
        return DDPRT_OK;
    if (memcmp(ranks, of->all.ranks, call->group.size * sizeof *ranks) == 0)
        return gather_by_host(of, call->received);
    char *all = malloc(ddprt_call_received_nbytes(call));
    DDPRT_TRY(ddprt_expect_memory(all));
    ddprt_status status = gather_by_host(of, all);
    ddprt_call_lay_out(of->received, of->sent, call);
    for (int i = 0; status == DDPRT_OK && i < call->group.size; i++)
        ddprt_span_copy(of->received[ranks[i]], of->blocks[i].data);
    free(all);
    return status;
}

/* A rank knows only its own blocks' lengths. */
static ddprt_status agree_on_longest(int64_t *longest, const ddprt_collective *of) {
    const ddprt_call *call = of->call;
    *longest = 0;
    for (int rank = 0; rank < call->group.size; rank++) {
        int64_t nbytes = (int64_t)(call->sent_counts[rank] * ddprt_dtype_nbytes(call->dtype));
        *longest = rank != call->group.rank && nbytes > *longest ? nbytes : *longest;
    }
    return ddprt_team_relay_allgather(of, &of->all, longest, 1);
}

static ddprt_status alltoall(const ddprt_collective *of) {
    int me = of->all.index;
    int64_t longest = INT64_MAX;
    if (of->all.size > MOST_DIRECT_RANKS)
        DDPRT_TRY(agree_on_longest(&longest, of));
    ddprt_call_lay_out(of->received, of->sent, of->call);
    ddprt_span_copy(of->received[me], of->sent[me].data);
    return ddprt_team_relays(of->all.size, longest) ? ddprt_team_exchange(of, &of->all, DDPRT_ALL_TO_ALL, longest)
                                                    : ddprt_team_exchange_pairs(of, &of->all);
}

ddprt_status ddprt_network_run(const ddprt_network *network, const ddprt_call *call) {
    ddprt_collective of;
    DDPRT_TRY(ddprt_collective_open(&of, network, call));
    switch (call->kind) {
    case DDPRT_CALL_BROADCAST: return broadcast(&of);
    case DDPRT_CALL_ALLGATHER: return allgather(&of);
    case DDPRT_CALL_ALLTOALL: return alltoall(&of);
    default: return ddprt_collective_reduce(&of);
    }
}
