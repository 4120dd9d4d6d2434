/* Reductions. A tensor goes by in rounds, and a round is cut into a piece for each lane: the same-numbered ranks of all
 * hosts. A host first combines its copies of each piece. The lane then cuts its piece into a block for each host,
 * and each block is combined in one place, in the hosts' order. So all ranks get the same bits. */
#include <string.h>

#include "comm/comm.h"
#include "comm/teams.h"

enum {
    SMALL_NBYTES = 32 << 10,      /* up to this much in all, every member takes everything */
    LEAST_BLOCK_NBYTES = 16 << 10 /* a shorter block is not worth another lane, or another round */
};

typedef struct {
    const ddprt_collective *of;
    size_t element_nbytes;
    int lanes;
    size_t rounds, lag;
    size_t parts;        /* one for each lane in each round */
    size_t block_nbytes; /* no block is longer */
    bool takes_all;      /* every member combines the whole piece */
    bool is_staged;      /* this rank works on a copy of the round, since its tensor must stay as it is */
    double host_divisor; /* a host's part of a mean is its sum over this power of two: exact, and never too large */
    char *staged, *inboxes, *host_inbox;
} reduction;

bool ddprt_allreduce_takes_all(size_t nbytes, int size) {
    return size == 2 || nbytes * size <= SMALL_NBYTES; /* two send no more that way */
}

double ddprt_reduction_crossing_nbytes(ddprt_call_kind kind, size_t nbytes, int host_count) {
    double others = host_count - 1, whole = (double)nbytes;
    if (kind == DDPRT_CALL_ALLREDUCE && ddprt_allreduce_takes_all(nbytes, host_count))
        return host_count * others * whole;
    double hops = ddprt_team_relays(host_count, nbytes / host_count) ? ddprt_team_relay_hops(host_count) : others;
    double handed_out = kind == DDPRT_CALL_ALLREDUCE ? others : kind == DDPRT_CALL_REDUCE ? others / host_count : 0;
    return (hops + handed_out) * whole;
}

/* ---- Where things lie ---- */

static bool scatters(const reduction *r) {
    return r->of->call->kind == DDPRT_CALL_REDUCE_SCATTER;
}

/* One of the even parts that the rounds and lanes cut `count` values into, counting from `data`. */
static ddprt_span part_of(const reduction *r, const void *data, size_t count, size_t round, int lane) {
    size_t parts = r->parts, part = round * r->lanes + lane;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a plan has a round and a lane
    size_t begin = count * part / parts, end = count * (part + 1) / parts;
    return (ddprt_span){data ? (char *)data + begin * r->element_nbytes : NULL, (end - begin) * r->element_nbytes};
}

/* A reduce-scatter's piece has a part of every rank's share. These are those of the placement's ranks in a range. */
static size_t nbytes_of_shares(const reduction *r, int first, int end, size_t round, int lane) {
    size_t nbytes = 0;
    for (int i = first; i < end; i++)
        nbytes += part_of(r, NULL, r->of->call->sent_counts[r->of->placement->ranks[i]], round, lane).nbytes;
    return nbytes;
}

static size_t piece_room(const reduction *r) {
    return r->block_nbytes * (r->takes_all ? 1 : r->of->node_count);
}

static ddprt_span piece_of(const reduction *r, size_t round, int lane) {
    const ddprt_call *call = r->of->call;
    ddprt_span piece = scatters(r) ? (ddprt_span){NULL, nbytes_of_shares(r, 0, call->group.size, round, lane)}
                                   : part_of(r, call->received, call->sent_count, round, lane);
    if (r->is_staged)
        piece.data = r->staged + (round % (2 * r->lag + 1) * r->lanes + lane) * piece_room(r);
    return piece;
}

/* Sets `blocks` to this round's part of each rank's share, where it lies in the tensor. */
static void find_shares(const reduction *r, size_t round, int lane) {
    const ddprt_call *call = r->of->call;
    const char *share = call->sent;
    for (int rank = 0; rank < call->group.size; rank++) {
        r->of->blocks[rank] = part_of(r, share, call->sent_counts[rank], round, lane);
        share += call->sent_counts[rank] * r->element_nbytes;
    }
}

/* Sets `blocks` to a piece's block for each node. */
static void find_blocks(const reduction *r, size_t round, int lane) {
    const ddprt_collective *of = r->of;
    if (scatters(r) && of->is_flat) {
        find_shares(r, round, lane);
        return;
    }
    ddprt_span piece = piece_of(r, round, lane);
    size_t count = piece.nbytes / r->element_nbytes, nodes = of->node_count, at = 0;
    for (int node = 0; node < of->node_count; node++) {
        size_t nbytes =
            scatters(r) ? nbytes_of_shares(r, ddprt_node_start(of, node), ddprt_node_start(of, node + 1), round, lane)
                        : count * (node + 1) / nodes * r->element_nbytes - at;
        of->blocks[node] = r->takes_all ? piece : (ddprt_span){piece.data + at, nbytes};
        at += nbytes;
    }
}

/* Where another node's copy of this node's block arrives. */
static char *inbox_of(const reduction *r, size_t round, int node) {
    return r->inboxes + (round % (r->lag + 1) * r->of->node_count + node) * r->block_nbytes;
}

/* ---- Within a host ---- */

static void stage(const reduction *r, size_t round, int lane) {
    const ddprt_collective *of = r->of;
    ddprt_span piece = piece_of(r, round, lane);
    if (!scatters(r)) {
        ddprt_span_copy(piece, part_of(r, of->call->sent, of->call->sent_count, round, lane).data);
        return;
    }
    find_shares(r, round, lane);
    for (int i = 0; i < of->placement->size; i++) {
        ddprt_span share = of->blocks[of->placement->ranks[i]];
        ddprt_span_copy((ddprt_span){piece.data, share.nbytes}, share.data);
        piece.data += share.nbytes;
    }
}

static bool suits_shared_memory(const reduction *r) {
    return r->of->host.size > 1 && ddprt_call_sent_nbytes(r->of->call) > SMALL_NBYTES;
}

static ddprt_status combine_on_host(const reduction *r, size_t round) {
    const ddprt_collective *of = r->of;
    int me = of->host.index;
    for (int lane = 0; lane < r->lanes; lane++)
        of->pieces[lane] = piece_of(r, round, lane);
    bool done = false;
    if (of->network->combine_on_host && suits_shared_memory(r))
        DDPRT_TRY(of->network->combine_on_host(&done, of->call, (ddprt_pieces){of->pieces, r->lanes}, r->host_divisor));
    if (done)
        return DDPRT_OK;
    memcpy(of->sent, of->pieces, r->lanes * sizeof *of->sent);
    for (int i = 0; me < r->lanes && i < of->host.size; i++) {
        of->received[i] = (ddprt_span){r->host_inbox + i * piece_room(r), of->pieces[me].nbytes};
        of->sources[i] = i == me ? of->pieces[me].data : of->received[i].data;
    }
    DDPRT_TRY(ddprt_team_exchange_pairs(of, &of->host));
    if (me < r->lanes)
        ddprt_call_combine(of->call, of->pieces[me].data, of->sources, of->host.size, r->host_divisor,
                           of->pieces[me].nbytes);
    return DDPRT_OK;
}

/* Gives the host's ranks each lane's entry of `pieces`. */
static ddprt_status share_on_host(const reduction *r) {
    const ddprt_collective *of = r->of;
    bool done = of->host.size == 1;
    if (of->network->share_on_host && suits_shared_memory(r))
        DDPRT_TRY(of->network->share_on_host(&done, of->call, (ddprt_pieces){of->pieces, r->lanes}));
    if (done)
        return DDPRT_OK;
    if (r->lanes == 1)
        return ddprt_team_broadcast(of, &of->host, of->pieces[0], 0);
    memcpy(of->received, of->pieces, r->lanes * sizeof *of->received);
    for (int i = 0; of->host.index < r->lanes && i < of->host.size; i++)
        of->sent[i] = of->pieces[of->host.index];
    return ddprt_team_exchange_pairs(of, &of->host);
}

/* ---- A round's three steps. Each waits for the exchange that the one before has started ---- */

enum { SCATTERING, GATHERING };

static bool is_in_lane(const reduction *r) {
    return r->of->host.index < r->lanes;
}

static bool is_pipelined(const reduction *r) {
    return r->lag > 0;
}

static int slot_of(const reduction *r, size_t round, int phase) {
    return DDPRT_FIRST_REDUCTION_SLOT + 2 * (int)(round % (r->lag + 1)) + phase;
}

static ddprt_status start_across(const reduction *r, size_t round, int phase, ddprt_pattern pattern) {
    const ddprt_collective *of = r->of;
    return is_pipelined(r) ? ddprt_team_start(of, slot_of(r, round, phase), &of->across, pattern, r->block_nbytes)
                           : ddprt_team_exchange(of, &of->across, pattern, r->block_nbytes);
}

static ddprt_status wait_across(const reduction *r, size_t round, int phase) {
    return is_pipelined(r) ? r->of->network->wait(r->of->call, slot_of(r, round, phase)) : DDPRT_OK;
}

static ddprt_status send_blocks(const reduction *r, size_t round) {
    const ddprt_collective *of = r->of;
    for (int lane = 0; r->is_staged && lane < r->lanes; lane++)
        stage(r, round, lane);
    if (!of->is_flat)
        DDPRT_TRY(combine_on_host(r, round));
    if (!is_in_lane(r))
        return DDPRT_OK;
    find_blocks(r, round, of->host.index);
    for (int node = 0; node < of->node_count; node++) {
        of->sent[node] = of->blocks[node];
        of->received[node] = (ddprt_span){inbox_of(r, round, node), of->blocks[of->node].nbytes};
    }
    bool gathers = r->takes_all && of->node_count > DDPRT_RADIX;
    if (gathers)
        ddprt_span_copy(of->received[of->node], of->blocks[of->node].data);
    return start_across(r, round, SCATTERING, gathers ? DDPRT_ALL_GATHER : DDPRT_ALL_TO_ALL);
}

static bool hands_out(const reduction *r) {
    return !r->takes_all && !scatters(r);
}

static ddprt_status combine_block(const reduction *r, size_t round) {
    const ddprt_collective *of = r->of;
    const ddprt_call *call = of->call;
    DDPRT_TRY(wait_across(r, round, SCATTERING));
    find_blocks(r, round, of->host.index);
    ddprt_span mine = of->blocks[of->node];
    for (int node = 0; node < of->node_count; node++)
        of->sources[node] = node == of->node ? mine.data : inbox_of(r, round, node);
    if (scatters(r) && of->is_flat)
        mine = part_of(r, call->received, call->received_count, round, 0);
    ddprt_call_combine(call, mine.data, of->sources, of->node_count, call->group.size / r->host_divisor, mine.nbytes);
    if (!hands_out(r))
        return DDPRT_OK;
    bool to_all = call->kind == DDPRT_CALL_ALLREDUCE;
    int root = ddprt_node_of(of, call->root);
    for (int node = 0; node < of->node_count; node++) {
        if (to_all || node == root)
            of->sent[node] = mine;
        if (to_all || of->node == root)
            of->received[node] = of->blocks[node];
    }
    return start_across(r, round, GATHERING, to_all ? DDPRT_ALL_GATHER : DDPRT_PAIRWISE);
}

static ddprt_status take_share(const reduction *r, size_t round) {
    const ddprt_collective *of = r->of;
    int first = ddprt_node_start(of, of->node);
    for (int lane = 0; lane < r->lanes; lane++) {
        find_blocks(r, round, lane);
        of->pieces[lane] = of->blocks[of->node];
    }
    DDPRT_TRY(share_on_host(r));
    for (int lane = 0; lane < r->lanes; lane++)
        ddprt_span_copy(part_of(r, of->call->received, of->call->received_count, round, lane),
                        of->pieces[lane].data + nbytes_of_shares(r, first, first + of->host.index, round, lane));
    return DDPRT_OK;
}

static ddprt_status take_result(const reduction *r, size_t round) {
    const ddprt_collective *of = r->of;
    if (is_in_lane(r) && hands_out(r))
        DDPRT_TRY(wait_across(r, round, GATHERING));
    if (scatters(r))
        return of->is_flat ? DDPRT_OK : take_share(r, round);
    if (of->call->kind == DDPRT_CALL_REDUCE && of->node != ddprt_node_of(of, of->call->root))
        return DDPRT_OK;
    for (int lane = 0; lane < r->lanes; lane++)
        of->pieces[lane] = piece_of(r, round, lane);
    DDPRT_TRY(share_on_host(r));
    for (int lane = 0; lane < r->lanes; lane++)
        ddprt_call_note_result(of->call, of->pieces[lane].data, of->pieces[lane].nbytes / r->element_nbytes);
    return DDPRT_OK;
}

/* ---- The plan, which all ranks make alike ---- */

static size_t divide_up(size_t a, size_t b) {
    return (a + b - 1) / b;
}

/* The most values that one node would combine, if the tensor were cut into only `parts` pieces. */
static size_t longest_block(const reduction *r, size_t parts) {
    const ddprt_collective *of = r->of;
    if (!scatters(r))
        return divide_up(divide_up(of->call->sent_count, parts), r->takes_all ? 1 : of->node_count);
    size_t longest = 0;
    for (int node = 0; node < of->node_count; node++) {
        size_t count = 0;
        for (int i = ddprt_node_start(of, node); i < ddprt_node_start(of, node + 1); i++)
            count += divide_up(of->call->sent_counts[of->placement->ranks[i]], parts);
        longest = count > longest ? count : longest;
    }
    return longest;
}

static void plan(reduction *r) {
    const ddprt_collective *of = r->of;
    const ddprt_call *call = of->call;
    r->takes_all =
        call->kind == DDPRT_CALL_ALLREDUCE && ddprt_allreduce_takes_all(ddprt_call_sent_nbytes(call), of->node_count);
    size_t nbytes = longest_block(r, 1) * r->element_nbytes;
    size_t lanes = ddprt_least(nbytes / LEAST_BLOCK_NBYTES, of->is_flat ? 1 : of->placement->fewest);
    r->lanes = lanes ? (int)lanes : 1;
    size_t most = of->network->round_nbytes / r->lanes / (r->takes_all ? 1 : of->node_count);
    r->rounds = divide_up(nbytes, r->lanes * (most > LEAST_BLOCK_NBYTES ? most : LEAST_BLOCK_NBYTES));
    r->lag = ddprt_least(of->network->lag, r->rounds - 1);
    r->parts = r->rounds * r->lanes;
    r->block_nbytes = longest_block(r, r->parts) * r->element_nbytes;
    r->is_staged = scatters(r) ? !of->is_flat : !ddprt_call_receives(call);
    r->host_divisor = 1;
    while (!of->is_flat && r->host_divisor < of->placement->most)
        r->host_divisor *= 2;
}

static ddprt_status reserve(reduction *r) {
    const ddprt_collective *of = r->of;
    size_t staged = r->is_staged ? (2 * r->lag + 1) * r->lanes * piece_room(r) : 0;
    size_t inboxes = (r->lag + 1) * of->node_count * r->block_nbytes;
    size_t host_inbox = of->is_flat ? 0 : of->host.size * piece_room(r);
    r->staged = ddprt_span_reserve(&of->call->comm->root->inbox, staged + inboxes + host_inbox);
    DDPRT_TRY(ddprt_expect_memory(r->staged));
    r->inboxes = r->staged + staged;
    r->host_inbox = r->inboxes + inboxes;
    return DDPRT_OK;
}

ddprt_status ddprt_collective_reduce(const ddprt_collective *of) {
    if (!of->call->sent_count)
        return DDPRT_OK;
    reduction r = {.of = of, .element_nbytes = ddprt_dtype_nbytes(of->call->dtype)};
    plan(&r);
    DDPRT_TRY(reserve(&r));
    size_t lag = r.lag, last_lag = hands_out(&r) ? 2 * lag : lag;
    for (size_t turn = 0; turn < r.rounds + last_lag; turn++) {
        if (turn < r.rounds)
            DDPRT_TRY(send_blocks(&r, turn));
        if (is_in_lane(&r) && turn >= lag && turn - lag < r.rounds)
            DDPRT_TRY(combine_block(&r, turn - lag));
        if (turn >= last_lag)
            DDPRT_TRY(take_result(&r, turn - last_lag));
    }
    return DDPRT_OK;
}
