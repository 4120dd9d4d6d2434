#include <string.h>

#include "comm/comm.h"
#include "comm/teams.h"

/* A relayed all-gather sends no more bytes than a direct one, so it suits longer blocks than an all-to-all does. */
enum { MOST_GATHERED_NBYTES = 16 << 10 };
/* An all-to-all's blocks make more hops in a larger team, so there they must be shorter still. */
enum { MOST_RELAYED_IN_ALL = 128 << 10 };

static void find_teams(ddprt_collective *of, int *across, int *all) {
    const ddprt_placement *placement = of->placement;
    int rank = of->call->group.rank, first = ddprt_node_start(of, of->node), index = 0;
    while (placement->ranks[first + index] != rank)
        index++;
    of->host = (ddprt_team){placement->ranks + first, ddprt_node_start(of, of->node + 1) - first, index, false};
    of->across = (ddprt_team){across, index < placement->fewest ? of->node_count : 0, of->node, true};
    for (int node = 0; node < of->across.size; node++)
        across[node] = placement->ranks[ddprt_node_start(of, node) + index];
    of->all = (ddprt_team){all, placement->size, rank, false};
    for (int other = 0; other < placement->size; other++)
        all[other] = other;
}

ddprt_status ddprt_collective_open(ddprt_collective *of, const ddprt_network *network, const ddprt_call *call) {
    const ddprt_placement *placement = ddprt_comm_placement(call->comm);
    size_t size = call->group.size;
    *of = (ddprt_collective){.call = call, .network = network, .placement = placement};
    of->is_flat = ddprt_placement_is_flat(placement);
    of->node_count = of->is_flat ? placement->size : placement->host_count;
    of->node = ddprt_node_of(of, call->group.rank);
    size_t each_nbytes = 4 * sizeof(ddprt_span) + sizeof(void *) + 2 * sizeof(int);
    of->received = ddprt_span_reserve(&call->comm->root->lists, size * each_nbytes);
    DDPRT_TRY(ddprt_expect_memory(of->received));
    memset(of->received, 0, 2 * size * sizeof(ddprt_span));
    of->sent = of->received + size;
    of->blocks = of->sent + size;
    of->pieces = of->blocks + size;
    of->sources = (const void **)(of->pieces + size);
    int *ranks = (int *)(of->sources + size);
    find_teams(of, ranks, ranks + size);
    return DDPRT_OK;
}

static void empty_lists(const ddprt_collective *of, const ddprt_team *team) {
    memset(of->received, 0, team->size * sizeof *of->received);
    memset(of->sent, 0, team->size * sizeof *of->sent);
}

ddprt_status ddprt_team_start(const ddprt_collective *of, int slot, const ddprt_team *team, ddprt_pattern pattern,
                              size_t longest) {
    DDPRT_TRY(of->network->start(of->call, slot, &(ddprt_exchange){team, pattern, of->received, of->sent, longest}));
    empty_lists(of, team);
    return DDPRT_OK;
}

/* The lists are lent to the exchanges that make up a longer one, so that one keeps a copy, with `nbytes` after it. */
static ddprt_status set_lists_aside(ddprt_exchange *whole, char **space, const ddprt_collective *of, size_t nbytes) {
    size_t size = whole->team->size, list_nbytes = size * sizeof(ddprt_span);
    ddprt_span *kept = ddprt_span_reserve(&of->call->comm->root->relayed, 2 * list_nbytes + nbytes);
    DDPRT_TRY(ddprt_expect_memory(kept));
    whole->received = memcpy(kept, of->received, list_nbytes);
    whole->sent = memcpy(kept + size, of->sent, list_nbytes);
    *space = (char *)(kept + 2 * size);
    empty_lists(of, whole->team);
    return DDPRT_OK;
}

static ddprt_status move_at_once(const ddprt_collective *of, const ddprt_team *team, ddprt_pattern pattern,
                                 size_t longest) {
    DDPRT_TRY(ddprt_team_start(of, 0, team, pattern, longest));
    return of->network->wait(of->call, 0);
}

static ddprt_span part_of(ddprt_span span, size_t offset, size_t most) {
    size_t done = ddprt_least(offset, span.nbytes);
    return (ddprt_span){span.data ? span.data + done : NULL, ddprt_least(most, span.nbytes - done)};
}

/* Rounds bound the messages that are under way, and let the timeout see progress on a slow link. */
static ddprt_status move_directly(const ddprt_collective *of, const ddprt_team *team, ddprt_pattern pattern,
                                  size_t longest) {
    size_t lag = of->network->lag, most = of->network->round_nbytes * (lag ? 1 : 4);
    if (longest <= most)
        return move_at_once(of, team, pattern, longest);
    ddprt_exchange whole = {.team = team};
    DDPRT_TRY(set_lists_aside(&whole, &(char *){NULL}, of, 0));
    size_t rounds = (longest + most - 1) / most;
    for (size_t round = 0; round < rounds + lag; round++) {
        for (int i = 0; round < rounds && i < team->size; i++) {
            of->received[i] = part_of(whole.received[i], round * most, most);
            of->sent[i] = part_of(whole.sent[i], round * most, most);
        }
        if (round < rounds)
            DDPRT_TRY(ddprt_team_start(of, 1 + (int)(round % (lag + 1)), team, pattern,
                                       ddprt_least(most, longest - round * most)));
        if (round >= lag)
            DDPRT_TRY(of->network->wait(of->call, 1 + (int)((round - lag) % (lag + 1))));
    }
    return DDPRT_OK;
}

ddprt_status ddprt_team_exchange_pairs(const ddprt_collective *of, const ddprt_team *team) {
    size_t longest = 0;
    for (int i = 0; i < team->size; i++) {
        longest = of->received[i].nbytes > longest ? of->received[i].nbytes : longest;
        longest = of->sent[i].nbytes > longest ? of->sent[i].nbytes : longest;
    }
    return move_directly(of, team, DDPRT_PAIRWISE, longest);
}

/* ---- Relaying, by Bruck's algorithms: step k reaches the members 1, 2 and 3 times 4^k places away ---- */

static int member_at(const ddprt_team *team, int distance) {
    return (team->index + team->size + distance) % team->size;
}

/* The blocks of `count` members, from the one at `distance` on. */
static size_t nbytes_from(const ddprt_exchange *whole, int distance, int count) {
    size_t nbytes = 0;
    for (int i = 0; i < count; i++)
        nbytes += whole->received[member_at(whole->team, distance + i)].nbytes;
    return nbytes;
}

static void unpack_gathered(const ddprt_exchange *whole, int distance, int count, const char *packed) {
    for (int i = 0; i < count; i++) {
        ddprt_span block = whole->received[member_at(whole->team, distance + i)];
        ddprt_span_copy(block, packed);
        packed += block.nbytes;
    }
}

static void keep_larger(int64_t *largest, const char *message, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int64_t other;
        memcpy(&other, message + i * sizeof other, sizeof other);
        largest[i] = other > largest[i] ? other : largest[i];
    }
}

/* This rank has the blocks of the `known` members from itself on, and gets up to three times as many. */
static ddprt_status gather_step(const ddprt_collective *of, const ddprt_exchange *whole, int known, char *out,
                                int64_t *largest, size_t count) {
    const ddprt_team *team = whole->team;
    size_t header_nbytes = count * sizeof *largest;
    ddprt_span_copy((ddprt_span){out, header_nbytes}, largest);
    char *in = out + header_nbytes;
    for (int i = 0; i < known; i++) {
        ddprt_span block = whole->received[member_at(team, i)];
        ddprt_span_copy((ddprt_span){in, block.nbytes}, block.data);
        in += block.nbytes;
    }
    int end = (int)ddprt_least((size_t)DDPRT_RADIX * known, team->size);
    char *next = in;
    for (int distance = known; distance < end; distance += known) {
        int blocks = (int)ddprt_least(known, end - distance);
        size_t nbytes = header_nbytes + nbytes_from(whole, distance, blocks);
        of->sent[member_at(team, -distance)] = (ddprt_span){out, header_nbytes + nbytes_from(whole, 0, blocks)};
        of->received[member_at(team, distance)] = (ddprt_span){next, nbytes};
        next += nbytes;
    }
    DDPRT_TRY(move_at_once(of, team, DDPRT_PAIRWISE, next - out));
    for (int distance = known; distance < end; distance += known) {
        int blocks = (int)ddprt_least(known, end - distance);
        keep_larger(largest, in, count);
        unpack_gathered(whole, distance, blocks, in + header_nbytes);
        in += header_nbytes + nbytes_from(whole, distance, blocks);
    }
    return DDPRT_OK;
}

ddprt_status ddprt_team_relay_allgather(const ddprt_collective *of, const ddprt_team *team, int64_t *largest,
                                        size_t count) {
    ddprt_exchange whole = {.team = team, .received = of->received};
    char *space;
    DDPRT_TRY(set_lists_aside(&whole, &space, of,
                              nbytes_from(&whole, 0, team->size) + DDPRT_RADIX * count * sizeof *largest));
    for (int known = 1; known < team->size; known *= DDPRT_RADIX)
        DDPRT_TRY(gather_step(of, &whole, known, space, largest, count));
    return DDPRT_OK;
}

/* Copies the entries of `table` whose index has `digit` at `place` to a message, or from it. Returns their bytes. */
static size_t pick_entries(char *table, char *message, bool to_message, int size, size_t stride, int place, int digit) {
    size_t nbytes = 0;
    for (int first = digit * place; first < size; first += DDPRT_RADIX * place) {
        size_t run = ddprt_least(place, size - first) * stride;
        char *entries = table + first * stride;
        memcpy(to_message ? message + nbytes : entries, to_message ? entries : message + nbytes, run);
        nbytes += run;
    }
    return nbytes;
}

/* Entry i of the table has i places to go, and goes by one of that number's digits in each step. */
static ddprt_status relay_table(const ddprt_collective *of, const ddprt_team *team, char *table, size_t stride) {
    int size = team->size;
    char *out = table + size * stride, *in = out + size * stride;
    for (int place = 1; place < size; place *= DDPRT_RADIX) {
        size_t at = 0;
        for (int digit = 1; digit < DDPRT_RADIX && digit * place < size; digit++) {
            size_t nbytes = pick_entries(table, out + at, true, size, stride, place, digit);
            of->sent[member_at(team, digit * place)] = (ddprt_span){out + at, nbytes};
            of->received[member_at(team, -digit * place)] = (ddprt_span){in + at, nbytes};
            at += nbytes;
        }
        DDPRT_TRY(move_at_once(of, team, DDPRT_PAIRWISE, at));
        at = 0;
        for (int digit = 1; digit < DDPRT_RADIX && digit * place < size; digit++)
            at += pick_entries(table, in + at, false, size, stride, place, digit);
    }
    return DDPRT_OK;
}

/* A block travels padded to the longest, behind its length. */
static ddprt_status relay_alltoall(const ddprt_collective *of, const ddprt_team *team, size_t longest) {
    ddprt_exchange whole = {.team = team};
    uint16_t nbytes;
    size_t stride = sizeof nbytes + longest;
    char *table;
    DDPRT_TRY(set_lists_aside(&whole, &table, of, 3 * stride * team->size));
    for (int i = 1; i < team->size; i++) {
        ddprt_span block = whole.sent[member_at(team, i)];
        nbytes = (uint16_t)block.nbytes;
        memcpy(table + i * stride, &nbytes, sizeof nbytes);
        ddprt_span_copy((ddprt_span){table + i * stride + sizeof nbytes, nbytes}, block.data);
    }
    DDPRT_TRY(relay_table(of, team, table, stride));
    for (int i = 1; i < team->size; i++) {
        int from = member_at(team, -i);
        memcpy(&nbytes, table + i * stride, sizeof nbytes);
        if (nbytes != whole.received[from].nbytes)
            return ddprt_fail(DDPRT_ECOMM, "rank %d sent %d bytes, but this rank expected %zu", team->ranks[from],
                              nbytes, whole.received[from].nbytes);
        ddprt_span_copy(whole.received[from], table + i * stride + sizeof nbytes);
    }
    return DDPRT_OK;
}

bool ddprt_team_relays(int size, size_t longest) {
    return size > DDPRT_RADIX && longest <= DDPRT_MOST_RELAYED_NBYTES && longest * size <= MOST_RELAYED_IN_ALL;
}

int ddprt_team_relay_hops(int size) {
    int hops = 0;
    for (int distance = 1; distance < size; distance++)
        for (int digits = distance; digits; digits /= DDPRT_RADIX)
            hops += digits % DDPRT_RADIX != 0;
    return hops;
}

ddprt_status ddprt_team_exchange(const ddprt_collective *of, const ddprt_team *team, ddprt_pattern pattern,
                                 size_t longest) {
    if (pattern == DDPRT_ALL_GATHER && team->size > DDPRT_RADIX && longest <= MOST_GATHERED_NBYTES)
        return ddprt_team_relay_allgather(of, team, NULL, 0);
    if (pattern == DDPRT_ALL_TO_ALL && ddprt_team_relays(team->size, longest))
        return relay_alltoall(of, team, longest);
    return move_directly(of, team, pattern, longest);
}

/* In each step, the members that have the values pass them to as many more. */
ddprt_status ddprt_team_broadcast(const ddprt_collective *of, const ddprt_team *team, ddprt_span all, int root) {
    if (team->is_across && of->network->broadcast)
        return of->network->broadcast(of->call, all, root);
    int place = (team->index + team->size - root) % team->size;
    for (int reached = 1; reached < team->size; reached *= 2) {
        if (place < reached && place + reached < team->size)
            of->sent[member_at(team, reached)] = all;
        else if (place >= reached && place < 2 * reached)
            of->received[member_at(team, -reached)] = all;
        else
            continue;
        DDPRT_TRY(ddprt_team_exchange_pairs(of, team));
    }
    return DDPRT_OK;
}
