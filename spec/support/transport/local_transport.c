/* A transport whose ranks all live on one thread of this process. Starting a call copies a message into a shared list
 * for each peer, and polling takes the peers' messages once they are all there. */
#include <ddprt_embed.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 16 };

typedef struct message {
    struct message *next;
    uint64_t group;
    int64_t from, to, tag; /* a collective's tag is its number in the group, negated */
    size_t nbytes;
    char data[];
} message;

typedef struct {
    ddprt_comm *roots[MOST_RANKS];
    message *messages;
    int groups;
    bool is_broken, is_polling;
} network;

typedef struct {
    network *network;
    uint64_t id;
    int64_t collectives;
    ddprt_comm **root; /* NULL in a split */
} group;

static void *zeros(size_t nbytes) {
    void *memory = calloc(1, nbytes + 1);
    if (!memory)
        abort();
    return memory;
}

static void post(const ddprt_call *call, int to, int64_t tag, const void *data, size_t nbytes) {
    const group *own = call->group.context;
    message **end = &own->network->messages;
    while (*end)
        end = &(*end)->next;
    *end = zeros(sizeof **end + nbytes);
    **end = (message){.group = own->id, .from = call->group.rank, .to = to, .tag = tag, .nbytes = nbytes};
    if (nbytes)
        memcpy((*end)->data, data, nbytes);
}

static message **find(const ddprt_call *call, int from, int64_t tag) {
    const group *own = call->group.context;
    for (message **link = &own->network->messages; *link; link = &(*link)->next)
        if ((*link)->group == own->id && (*link)->from == from && (*link)->to == call->group.rank &&
            (*link)->tag == tag)
            return link;
    return NULL;
}

static message *take(message **link) {
    message *taken = *link;
    *link = taken->next;
    return taken;
}

static ddprt_status start(ddprt_call *call) {
    group *own = call->group.context;
    size_t element_nbytes = ddprt_dtype_nbytes(call->dtype);
    if (own->network->is_broken)
        return ddprt_transport_error("the network is down");
    if (call->kind == DDPRT_CALL_SEND)
        post(call, call->peer, call->tag, call->sent, call->sent_count * element_nbytes);
    if (call->kind == DDPRT_CALL_SEND || call->kind == DDPRT_CALL_RECV)
        return DDPRT_OK;
    call->tag = (int)-++own->collectives;
    const char *share = call->sent;
    for (int rank = 0; rank < call->group.size; rank++) {
        size_t nbytes = (call->sent_counts ? call->sent_counts[rank] : call->sent_count) * element_nbytes;
        if (call->kind == DDPRT_CALL_SPLIT)
            post(call, rank, call->tag, (int[]){call->color, call->key}, 2 * sizeof(int));
        else
            post(call, rank, call->tag, share, nbytes);
        share += call->sent_counts ? nbytes : 0;
    }
    return DDPRT_OK;
}

static ddprt_status convert(void *to, ddprt_dtype to_dtype, void *from, ddprt_dtype from_dtype, size_t count) {
    ddprt_device *cpu;
    ddprt_tensor *wrapped = NULL;
    ddprt_status status = ddprt_device_open(&cpu, "cpu");
    if (status == DDPRT_OK)
        status = ddprt_tensor_wrap(&wrapped, cpu, from_dtype, &(ddprt_shape){1, {(int64_t)count}}, from, NULL, NULL);
    if (status == DDPRT_OK)
        status = ddprt_tensor_read(to, to_dtype, wrapped);
    ddprt_tensor_free(wrapped);
    return status;
}

typedef union {
    int64_t integer;
    double real;
} number;

#define COMBINE(op, a, b)                                                                                              \
    ((op) == DDPRT_PRODUCT ? (a) * (b)                                                                                 \
     : (op) == DDPRT_MIN   ? ((b) < (a) || isnan((double)(b)) ? (b) : (a))                                             \
     : (op) == DDPRT_MAX   ? ((b) > (a) || isnan((double)(b)) ? (b) : (a))                                             \
                           : (a) + (b))

/* Reduces in 64 bits, in rank order. */
static ddprt_status reduce(const ddprt_call *call, message *const *all) {
    bool is_integer = call->dtype == DDPRT_I32 || call->dtype == DDPRT_I64 || call->dtype == DDPRT_U8;
    ddprt_dtype wide = is_integer ? DDPRT_I64 : DDPRT_F64;
    size_t count = call->received_count;
    number *result = zeros(2 * count * sizeof *result), *next = result + count;
    ddprt_status status = convert(result, wide, all[0]->data, call->dtype, count);
    for (int rank = 1; rank < call->group.size && status == DDPRT_OK; rank++) {
        status = convert(next, wide, all[rank]->data, call->dtype, count);
        for (size_t i = 0; i < count; i++)
            if (is_integer)
                result[i].integer = COMBINE(call->op, result[i].integer, next[i].integer);
            else
                result[i].real = COMBINE(call->op, result[i].real, next[i].real);
    }
    for (size_t i = 0; call->op == DDPRT_MEAN && i < count; i++)
        result[i].real /= call->group.size;
    for (size_t i = 0; call->finite_count && i < count; i++)
        *call->finite_count += is_integer || isfinite((float)result[i].real);
    if (status == DDPRT_OK)
        status = convert(call->received, call->dtype, result, wide, count);
    free(result);
    return status;
}

static void split(ddprt_call *call, message *const *all) {
    if (call->color < 0)
        return;
    const group *whole = call->group.context;
    group *part = call->split.context = zeros(sizeof *part);
    *part = (group){.network = whole->network, .id = (whole->id * 1000003 - call->tag) * 1000003 + call->color};
    whole->network->groups++;
    for (int rank = 0; rank < call->group.size; rank++) {
        int theirs[2];
        memcpy(theirs, all[rank]->data, sizeof theirs);
        if (theirs[0] != call->color)
            continue;
        call->split.size++;
        call->split.rank += theirs[1] < call->key || (theirs[1] == call->key && rank < call->group.rank);
    }
}

static ddprt_status concatenate(const ddprt_call *call, message *const *all, int count) {
    char *next = call->received;
    size_t room = call->received_count * ddprt_dtype_nbytes(call->dtype);
    for (int i = 0; i < count; next += all[i]->nbytes, room -= all[i]->nbytes, i++) {
        if (all[i]->nbytes > room)
            return ddprt_transport_error("a rank sent more than this one expected");
        if (all[i]->nbytes)
            memcpy(next, all[i]->data, all[i]->nbytes);
    }
    return DDPRT_OK;
}

static ddprt_status finish(ddprt_call *call, message *const *all) {
    switch (call->kind) {
    case DDPRT_CALL_SPLIT: split(call, all); return DDPRT_OK;
    case DDPRT_CALL_RECV: return concatenate(call, all, 1);
    case DDPRT_CALL_BROADCAST: return concatenate(call, all + call->root, 1);
    case DDPRT_CALL_ALLGATHER:
    case DDPRT_CALL_ALLTOALL: return concatenate(call, all, call->group.size);
    case DDPRT_CALL_REDUCE: return call->group.rank == call->root ? reduce(call, all) : DDPRT_OK;
    default: return reduce(call, all);
    }
}

/* Without this, a rank that waits would keep the others' queued work from running. */
static void poll_other_ranks(network *shared) {
    if (shared->is_polling)
        return;
    shared->is_polling = true;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        if (shared->roots[rank])
            ddprt_comm_poll(shared->roots[rank]);
    shared->is_polling = false;
}

static ddprt_status poll(bool *done, ddprt_call *call) {
    network *shared = ((group *)call->group.context)->network;
    if (shared->is_broken)
        return ddprt_transport_error("the network is down");
    *done = call->kind == DDPRT_CALL_SEND;
    if (*done)
        return DDPRT_OK;
    bool is_recv = call->kind == DDPRT_CALL_RECV;
    int first = is_recv ? call->peer : 0, count = is_recv ? 1 : call->group.size;
    for (int i = 0; i < count; i++)
        if (!find(call, first + i, call->tag)) {
            poll_other_ranks(shared);
            return DDPRT_OK;
        }
    message *all[MOST_RANKS] = {0};
    for (int i = 0; i < count; i++)
        all[i] = take(find(call, first + i, call->tag));
    ddprt_status status = finish(call, all);
    for (int i = 0; i < count; i++)
        free(all[i]);
    *done = true;
    return status;
}

static void free_group(void *context) {
    group *own = context;
    network *shared = own->network;
    if (own->root)
        *own->root = NULL;
    free(own);
    if (--shared->groups > 0)
        return;
    while (shared->messages)
        free(take(&shared->messages));
    free(shared);
}

/* Fills `roots` with ranks 0 to size - 1 of a new job. Returns a switch that makes all calls fail, or NULL. */
bool *local_transport_open(ddprt_comm **roots, int size) {
    if (size < 1 || size > MOST_RANKS)
        return NULL;
    const ddprt_transport transport = {.start = start, .poll = poll, .free = free_group};
    network *shared = zeros(sizeof *shared);
    shared->groups = size;
    for (int rank = 0; rank < size; rank++) {
        group *own = zeros(sizeof *own);
        *own = (group){.network = shared, .root = &shared->roots[rank]};
        if (ddprt_comm_new(own->root, &transport, own, rank, size) != DDPRT_OK)
            abort();
        roots[rank] = *own->root;
    }
    return &shared->is_broken;
}
