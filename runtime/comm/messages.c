/* A transport that makes every collective from a host's sends and receives. A split is only a list of ranks with tags
 * of its own, so it opens no connection. */
#include <string.h>

#include "comm/comm.h"
#include "comm/teams.h"
#include "internal/host.h"

enum {
    MOST_SPLITS = (1 << 15) - 1,
    TAG_COUNT = 1 << 15, /* of each group. Its collectives have the last, and its sends and receives the others */
    MOST_MAXIMA = 4
};

/* The messages of an exchange that is under way. */
typedef struct {
    ddprt_span space;
    int count;
} batch;

typedef struct group {
    struct group *root;
    int number;
    ddprt_placement *placement;
    /* These are the root's alone. */
    ddprt_messenger messenger;
    int last_number;
    batch slots[DDPRT_EXCHANGE_SLOTS];
    int members[]; /* its ranks in the root */
} group;

static ddprt_status move(bool *done, const group *ranks, const ddprt_message *messages, int count,
                         ddprt_messages_action action) {
    ddprt_messages_state state = DDPRT_MESSAGES_FAILED;
    ranks->root->messenger.move(&state, messages, count, action);
    *done = state == DDPRT_MESSAGES_DONE;
    return state == DDPRT_MESSAGES_FAILED ? ddprt_transport_error("its messages were cut off") : DDPRT_OK;
}

static ddprt_message message_of(const group *ranks, ddprt_span span, int peer, int tag, bool is_sent) {
    int in_root = ranks->members[peer], first_tag = ranks->number * TAG_COUNT;
    return (ddprt_message){span.data, span.nbytes, in_root, first_tag + tag, is_sent, tag == TAG_COUNT - 1};
}

/* Receives go first, so that no send has to wait for one. */
static ddprt_status start_exchange(const ddprt_call *call, int slot, const ddprt_exchange *of) {
    const group *ranks = call->group.context;
    batch *listed = &ranks->root->slots[slot];
    int me = of->team->index, size = of->team->size;
    ddprt_message *messages = ddprt_span_reserve(&listed->space, sizeof *messages * 2 * size);
    DDPRT_TRY(ddprt_expect_memory(messages));
    listed->count = 0;
    for (int is_sent = 0; is_sent < 2; is_sent++)
        for (int hop = 1; hop < size; hop++) {
            int peer = (me + (is_sent ? hop : size - hop)) % size;
            ddprt_span span = is_sent ? of->sent[peer] : of->received[peer];
            if (span.nbytes)
                messages[listed->count++] = message_of(ranks, span, of->team->ranks[peer], TAG_COUNT - 1, is_sent);
        }
    bool is_left_to_wait = slot == 0 || listed->count == 0; /* which saves a call of the host */
    return is_left_to_wait ? DDPRT_OK : move(&(bool){false}, ranks, messages, listed->count, DDPRT_MESSAGES_START);
}

static ddprt_status wait_for_exchange(const ddprt_call *call, int slot) {
    const group *ranks = call->group.context;
    const batch *listed = &ranks->root->slots[slot];
    /* An unfinished receive needs polling, since its peer may wait for it before this collective. */
    ddprt_messages_action action = call->comm->root->unfinished.first ? DDPRT_MESSAGES_TEST : DDPRT_MESSAGES_WAIT;
    bool done = listed->count == 0;
    for (double since = 0; !done;) {
        DDPRT_TRY(move(&done, ranks, (const ddprt_message *)listed->space.data, listed->count, action));
        if (!done)
            DDPRT_TRY(ddprt_transport_pause(call, &since));
    }
    ddprt_transport_note_progress(call);
    return DDPRT_OK;
}

static const ddprt_placement *placement_of(const void *context) {
    return ((const group *)context)->placement;
}

/* On one host a round stays in cache. Between hosts, enough is under way to hide the latency. */
static const ddprt_network *network_of(const ddprt_call *call) {
    static const ddprt_network NEAR = {start_exchange, wait_for_exchange, .round_nbytes = 1 << 20};
    static const ddprt_network FAR = {start_exchange, wait_for_exchange, .round_nbytes = 2 << 20, .lag = 2};
    return placement_of(call->group.context)->host_count == 1 ? &NEAR : &FAR;
}

static ddprt_status new_group(group **made, group *root, int size) {
    *made = calloc(1, sizeof **made + size * sizeof(int));
    DDPRT_TRY(ddprt_expect_memory(*made));
    (*made)->root = root ? root : *made;
    return DDPRT_OK;
}

static void free_group(void *context) {
    group *ranks = context;
    for (int slot = 0; slot < DDPRT_EXCHANGE_SLOTS; slot++)
        free(ranks->slots[slot].space.data);
    free(ranks->placement);
    free(ranks);
}

/* Gathers `nbytes` of every rank at `sources`, beside the maximum of `count` values. Its messages are the same for any
 * `nbytes` but for their lengths, so ranks that are at different calls still get that maximum. */
static ddprt_status gather(ddprt_collective *of, const ddprt_call *call, const void *mine, size_t nbytes,
                           int64_t *largest, size_t count) {
    DDPRT_TRY(ddprt_collective_open(of, network_of(call), call));
    char *all = ddprt_span_reserve(&call->comm->root->inbox, call->group.size * nbytes);
    DDPRT_TRY(ddprt_expect_memory(all));
    for (int rank = 0; rank < call->group.size; rank++) {
        of->received[rank] = (ddprt_span){all + rank * nbytes, nbytes};
        of->sources[rank] = of->received[rank].data;
    }
    ddprt_span_copy(of->received[call->group.rank], mine);
    return ddprt_team_relay_allgather(of, &of->all, largest, count);
}

typedef struct {
    int color, key, rank;
} split_choice;

static int by_key(const void *a, const void *b) {
    const split_choice *left = a, *right = b;
    return left->key != right->key ? (left->key > right->key) - (left->key < right->key) : left->rank - right->rank;
}

static ddprt_status split(ddprt_call *call) {
    const group *ranks = call->group.context;
    group *root = ranks->root, *part;
    int size = call->group.size;
    split_choice mine = {call->color, call->key, call->group.rank};
    int64_t last_number = root->last_number;
    ddprt_collective of;
    DDPRT_TRY(gather(&of, call, &mine, sizeof mine, &last_number, 1));
    root->last_number = (int)last_number + 1;
    if (root->last_number > MOST_SPLITS)
        return ddprt_fail(DDPRT_ECOMM, "a job can split its communicators at most %d times", MOST_SPLITS);
    if (call->color < 0)
        return DDPRT_OK;
    DDPRT_TRY(new_group(&part, root, size));
    part->number = root->last_number;
    call->split = (ddprt_group){.context = part};
    split_choice *all = (split_choice *)of.sources[0];
    qsort(all, size, sizeof *all, by_key);
    for (int i = 0; i < size; i++) {
        if (all[i].rank == mine.rank)
            call->split.rank = call->split.size;
        if (all[i].color == mine.color)
            part->members[call->split.size++] = ranks->members[all[i].rank];
    }
    ddprt_status status =
        ddprt_placement_new(&part->placement, root->placement->host_of, part->members, call->split.size);
    if (status != DDPRT_OK)
        free_group(part);
    return status;
}

static ddprt_status start_message(ddprt_call *call) {
    bool sends = call->kind == DDPRT_CALL_SEND;
    ddprt_span all = sends ? (ddprt_span){(char *)call->sent, ddprt_call_sent_nbytes(call)}
                           : (ddprt_span){call->received, ddprt_call_received_nbytes(call)};
    ddprt_message *message = call->state = malloc(sizeof *message);
    DDPRT_TRY(ddprt_expect_memory(message));
    *message = message_of(call->group.context, all, call->peer, call->tag, sends);
    return DDPRT_OK;
}

/* The first poll starts a send or a receive. */
static ddprt_status poll(bool *done, ddprt_call *call) {
    *done = !call->state;
    if (*done)
        return DDPRT_OK;
    ddprt_status status = move(done, call->group.context, call->state, 1, DDPRT_MESSAGES_TEST);
    if (*done || status != DDPRT_OK)
        free(call->state);
    return status;
}

/* A small all-reduce travels behind its check, in the same messages. A rank at another call reads only the check. */
static ddprt_status check_and_allreduce(bool *done, ddprt_work *work) {
    const ddprt_call *call = &work->call;
    const ddprt_placement *placement = placement_of(call->group.context);
    size_t nbytes = ddprt_call_sent_nbytes(call);
    *done = ddprt_placement_is_flat(placement) && sizeof work->check + nbytes <= DDPRT_SMALL_MESSAGE_NBYTES &&
            ddprt_allreduce_takes_all(nbytes, call->group.size);
    if (!*done)
        return DDPRT_OK;
    ddprt_collective of;
    DDPRT_TRY(gather(&of, call, call->sent, nbytes, work->check, sizeof work->check / sizeof *work->check));
    if (!ddprt_work_has_matched(work) || !nbytes)
        return DDPRT_OK;
    ddprt_call_combine(call, call->received, of.sources, call->group.size, call->group.size, nbytes);
    ddprt_call_note_result(call, call->received, call->received_count);
    return DDPRT_OK;
}

/* A check by itself is such a call. */
static bool is_small_maximum(const ddprt_call *call) {
    return call->kind == DDPRT_CALL_ALLREDUCE && call->op == DDPRT_MAX && call->dtype == DDPRT_I64 &&
           call->sent_count <= MOST_MAXIMA;
}

static ddprt_status start(ddprt_call *call) {
    call->state = NULL;
    if (call->kind == DDPRT_CALL_SEND || call->kind == DDPRT_CALL_RECV)
        return start_message(call);
    if (call->kind == DDPRT_CALL_SPLIT)
        return split(call);
    if (is_small_maximum(call))
        return gather(&(ddprt_collective){0}, call, NULL, 0, call->received, call->sent_count);
    return ddprt_network_run(network_of(call), call);
}

static void fail(void *context, const char *message) {
    ((group *)context)->messenger.fail(message);
}

const int *ddprt_comm_members(const ddprt_comm *comm) {
    const group *ranks = comm->group.context;
    bool is_whole = comm->group.size == comm->root->comm.group.size;
    for (int rank = 0; rank < comm->group.size; rank++)
        is_whole = is_whole && ranks->members[rank] == rank;
    return is_whole ? NULL : ranks->members;
}

ddprt_status ddprt_comm_over_messages(ddprt_comm **root, const ddprt_messenger *messenger, int rank, int size,
                                      const int *hosts) {
    static const ddprt_transport TRANSPORT = {start, poll, fail, free_group, NULL, true};
    group *all;
    DDPRT_TRY(new_group(&all, NULL, size > 0 ? size : 0));
    all->messenger = *messenger;
    for (int i = 0; i < size; i++)
        all->members[i] = i;
    ddprt_status status = ddprt_placement_new(&all->placement, hosts, NULL, size > 0 ? size : 0);
    if (status == DDPRT_OK)
        status = ddprt_comm_new(root, &TRANSPORT, all, rank, size);
    if (status != DDPRT_OK) {
        free_group(all);
        return status;
    }
    (*root)->root->check_and_allreduce = check_and_allreduce;
    (*root)->root->placement_of = placement_of;
    return DDPRT_OK;
}
