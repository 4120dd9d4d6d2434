#include "mpi/transport.h"

#include <stdlib.h>
#include <string.h>

enum { LARGEST_MESSAGE = 1 << 30 }; /* MPI counts are ints, so longer messages go in parts */
enum { SMALL_COUNT = 4 };
enum {
    SMALL_NBYTES = 1 << 15
}; /* up to this much in all, an all-reduce goes faster as messages than through a window */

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

static ddprt_status allreduce(const ddprt_call *call) {
    bool done = false;
    if (ddprt_call_sent_nbytes(call) * call->group.size > SMALL_NBYTES)
        DDPRT_TRY(ddprt_shared_allreduce(&done, call, 1));
    return done ? DDPRT_OK : ddprt_mpi_run(call);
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
        int nbytes = ddprt_mpi_piece_of(all, offset, LARGEST_MESSAGE), tag = DDPRT_FIRST_MESSAGE_TAG + call->tag;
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
    case DDPRT_CALL_ALLREDUCE: return is_small_maximum(call) ? start_small_maximum(call) : allreduce(call);
    case DDPRT_CALL_SPLIT: return split(call);
    case DDPRT_CALL_SEND:
    case DDPRT_CALL_RECV: return start_message(call);
    default: return ddprt_mpi_run(call);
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
