#include "mpi/transport.h"

#include <stdlib.h>
#include <string.h>

#include "cpu/cpu.h"

enum { COLLECTIVE_TAG, FIRST_MESSAGE_TAG };
enum { LARGEST_MESSAGE = 1 << 30 }; /* MPI counts are ints, so longer messages go in parts */
enum { SMALL_COUNT = 4 };

/* Small enough that the watchdog sees progress on a slow link. */
enum { PIECE_NBYTES = 8 << 20 };

/* Over TCP, Open MPI holds back a message of 64 KiB or more until the receiver answers. With several peers that answer
 * queues behind the receiver's own data, and the link stands idle. */
enum { EAGER_NBYTES = 63 << 10, EAGER_BURST = 16 };

ddprt_status ddprt_mpi_failure(int code, const char *call) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    return ddprt_fail(DDPRT_ECOMM, "%.*s failed: %s", (int)strcspn(call, "("), call, text);
}

ddprt_status ddprt_mpi_wait(const ddprt_call *call, int count, MPI_Request *requests, MPI_Status *statuses) {
    for (double since = 0;;) {
        int done;
        int code = MPI_Testall(count, requests, &done, statuses);
        for (int i = 0; code == MPI_ERR_IN_STATUS && statuses != MPI_STATUSES_IGNORE && i < count; i++)
            if (statuses[i].MPI_ERROR != MPI_SUCCESS && statuses[i].MPI_ERROR != MPI_ERR_PENDING)
                code = statuses[i].MPI_ERROR;
        if (code != MPI_SUCCESS)
            return ddprt_mpi_failure(code, "MPI_Testall");
        if (done)
            break;
        DDPRT_TRY(ddprt_transport_pause(call, &since));
    }
    ddprt_transport_note_progress(call);
    return DDPRT_OK;
}

void ddprt_call_note_result(const ddprt_call *call, const void *part, size_t count) {
    if (call->finite_count && call->dtype == DDPRT_F32 && ddprt_cpu.all_finite(part, count))
        *call->finite_count += count;
}

static int piece_of(ddprt_span span, size_t offset, size_t most) {
    return span.nbytes > offset ? (int)ddprt_least(most, span.nbytes - offset) : 0;
}

/* An exchange goes in rounds, each of up to `burst` messages to and from every peer. */
typedef struct {
    const ddprt_call *call;
    const ddprt_span *received, *sent;
    size_t message_nbytes, burst;
    MPI_Request *requests;
    MPI_Status *statuses;
    int *expected_nbytes;
} exchange;

/* Moves the round that starts at `first` of every span. Sets `posted` to how many messages that took. */
static ddprt_status exchange_round(int *posted, const exchange *of, size_t first) {
    const ddprt_group *group = &of->call->group;
    MPI_Comm comm = ddprt_mpi_of(of->call)->comm;
    size_t most = of->message_nbytes, end = first + of->burst * most;
    int receives = 0;
    for (int hop = 1; hop < group->size; hop++) {
        int peer = (group->rank + group->size - hop) % group->size;
        ddprt_span span = of->received[peer];
        for (size_t at = first; at < ddprt_least(end, span.nbytes); at += most) {
            int nbytes = of->expected_nbytes[receives] = piece_of(span, at, most);
            DDPRT_MPI(
                MPI_Irecv(span.data + at, nbytes, MPI_BYTE, peer, COLLECTIVE_TAG, comm, &of->requests[receives++]));
        }
    }
    *posted = receives;
    for (int hop = 1; hop < group->size; hop++) {
        int peer = (group->rank + hop) % group->size;
        ddprt_span span = of->sent[peer];
        for (size_t at = first; at < ddprt_least(end, span.nbytes); at += most)
            DDPRT_MPI(MPI_Isend(span.data + at, piece_of(span, at, most), MPI_BYTE, peer, COLLECTIVE_TAG, comm,
                                &of->requests[(*posted)++]));
    }
    if (*posted)
        DDPRT_TRY(ddprt_mpi_wait(of->call, *posted, of->requests, of->statuses));
    for (int i = 0, nbytes; i < receives; i++) {
        DDPRT_MPI(MPI_Get_count(&of->statuses[i], MPI_BYTE, &nbytes));
        if (nbytes != of->expected_nbytes[i])
            return ddprt_fail(DDPRT_ECOMM, "rank %d sent less than this rank expected", of->statuses[i].MPI_SOURCE);
    }
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_exchange(const ddprt_call *call, const ddprt_span *received, const ddprt_span *sent) {
    const ddprt_group *group = &call->group;
    ddprt_span to_self = received[group->rank], from_self = sent[group->rank];
    if (to_self.nbytes && to_self.data != from_self.data)
        memcpy(to_self.data, from_self.data, to_self.nbytes);
    bool is_eager = group->size > 2;
    exchange of = {.call = call,
                   .received = received,
                   .sent = sent,
                   .message_nbytes = is_eager ? EAGER_NBYTES : PIECE_NBYTES,
                   .burst = is_eager ? EAGER_BURST : 1};
    size_t most_messages = 2 * of.burst * group->size;
    of.requests = malloc(most_messages * sizeof(MPI_Request));
    of.statuses = malloc(most_messages * sizeof(MPI_Status));
    of.expected_nbytes = malloc(most_messages * sizeof(int));
    ddprt_status status =
        of.requests && of.statuses && of.expected_nbytes ? DDPRT_OK : ddprt_fail(DDPRT_ENOMEM, "out of memory");
    int posted = 1;
    for (size_t first = 0; status == DDPRT_OK && posted; first += of.burst * of.message_nbytes)
        status = exchange_round(&posted, &of, first);
    free((void *)of.requests);
    free(of.statuses);
    free(of.expected_nbytes);
    return status;
}

static ddprt_status exchange_shares(const ddprt_call *call) {
    int size = call->group.size;
    ddprt_span *spans = calloc(size, 2 * sizeof *spans);
    DDPRT_TRY(ddprt_expect_memory(spans));
    ddprt_call_lay_out(spans, spans + size, call);
    ddprt_status status = ddprt_mpi_exchange(call, spans, spans + size);
    free(spans);
    return status;
}

static ddprt_status broadcast(const ddprt_call *call) {
    ddprt_span all = {call->received, call->received_count * ddprt_dtype_nbytes(call->dtype)};
    for (size_t offset = 0; offset < all.nbytes; offset += PIECE_NBYTES) {
        MPI_Request request;
        DDPRT_MPI(MPI_Ibcast(all.data + offset, piece_of(all, offset, PIECE_NBYTES), MPI_BYTE, call->root,
                             ddprt_mpi_of(call)->comm, &request));
        DDPRT_TRY(ddprt_mpi_wait(call, 1, &request, MPI_STATUSES_IGNORE));
    }
    return DDPRT_OK;
}

/* The state of a call that is left to `poll`. */
typedef struct {
    int64_t operand[SMALL_COUNT];
    int count;
    MPI_Request requests[];
} pending_requests;

/* The cross-rank check and f16's scale are such calls. MPI's own all-reduce is exact here, and needs fewer messages. */
static bool is_small_maximum(const ddprt_call *call) {
    return call->op == DDPRT_MAX && (call->dtype == DDPRT_I32 || call->dtype == DDPRT_I64) && call->sent_count > 0 &&
           call->sent_count <= SMALL_COUNT;
}

static ddprt_status start_small_maximum(ddprt_call *call) {
    pending_requests *pending = call->state = calloc(1, sizeof *pending + sizeof(MPI_Request));
    DDPRT_TRY(ddprt_expect_memory(pending));
    memcpy(pending->operand, call->sent, ddprt_call_sent_nbytes(call)); /* in place, Open MPI takes twice the steps */
    DDPRT_MPI(MPI_Iallreduce(pending->operand, call->received, (int)call->sent_count,
                             call->dtype == DDPRT_I32 ? MPI_INT32_T : MPI_INT64_T, MPI_MAX, ddprt_mpi_of(call)->comm,
                             &pending->requests[pending->count++]));
    return DDPRT_OK;
}

/* A header's send is synchronous, so that a send which nobody receives is noticed whatever its size. */
static ddprt_status start_message(ddprt_call *call) {
    bool sends = call->kind == DDPRT_CALL_SEND;
    ddprt_span all = sends ? (ddprt_span){(char *)call->sent, ddprt_call_sent_nbytes(call)}
                           : (ddprt_span){call->received, ddprt_call_received_nbytes(call)};
    size_t parts = all.nbytes / LARGEST_MESSAGE + 1;
    pending_requests *pending = call->state = calloc(1, sizeof *pending + parts * sizeof(MPI_Request));
    DDPRT_TRY(ddprt_expect_memory(pending));
    MPI_Comm comm = ddprt_mpi_of(call)->comm;
    for (size_t offset = 0; offset < all.nbytes; offset += LARGEST_MESSAGE) {
        int nbytes = piece_of(all, offset, LARGEST_MESSAGE), tag = FIRST_MESSAGE_TAG + call->tag;
        MPI_Request *request = &pending->requests[pending->count++];
        if (!sends)
            DDPRT_MPI(MPI_Irecv(all.data + offset, nbytes, MPI_BYTE, call->peer, tag, comm, request));
        else if (call->tag == 0)
            DDPRT_MPI(MPI_Issend(all.data + offset, nbytes, MPI_BYTE, call->peer, tag, comm, request));
        else
            DDPRT_MPI(MPI_Isend(all.data + offset, nbytes, MPI_BYTE, call->peer, tag, comm, request));
    }
    return DDPRT_OK;
}

static ddprt_status split(ddprt_call *call) {
    MPI_Comm part;
    DDPRT_MPI(
        MPI_Comm_split(ddprt_mpi_of(call)->comm, call->color < 0 ? MPI_UNDEFINED : call->color, call->key, &part));
    if (call->color < 0)
        return DDPRT_OK;
    ddprt_mpi_context *context = call->split.context = calloc(1, sizeof *context);
    DDPRT_TRY(ddprt_expect_memory(context));
    context->comm = part;
    DDPRT_MPI(MPI_Comm_rank(part, &call->split.rank));
    DDPRT_MPI(MPI_Comm_size(part, &call->split.size));
    return ddprt_mpi_place(context);
}

ddprt_status ddprt_mpi_start(ddprt_call *call) {
    switch (call->kind) {
    case DDPRT_CALL_ALLREDUCE: return is_small_maximum(call) ? start_small_maximum(call) : ddprt_mpi_reduce(call);
    case DDPRT_CALL_REDUCE:
    case DDPRT_CALL_REDUCE_SCATTER: return ddprt_mpi_reduce(call);
    case DDPRT_CALL_BROADCAST: return broadcast(call);
    case DDPRT_CALL_ALLGATHER:
    case DDPRT_CALL_ALLTOALL: return exchange_shares(call);
    case DDPRT_CALL_SPLIT: return split(call);
    default: return start_message(call);
    }
}

ddprt_status ddprt_mpi_poll(bool *done, ddprt_call *call) {
    pending_requests *pending = call->state;
    int finished = true;
    if (pending)
        DDPRT_MPI(MPI_Testall(pending->count, pending->requests, &finished, MPI_STATUSES_IGNORE));
    *done = finished;
    if (finished)
        free(pending);
    return DDPRT_OK;
}
