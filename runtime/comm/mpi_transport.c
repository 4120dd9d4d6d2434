/* Collectives of host memory over MPI. */
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"
#include "comm/queue.h"

/* Small enough that the watchdog sees progress on a slow link. */
enum { PIECE_NBYTES = 8 << 20 };

ddprt_status ddprt_mpi_failure(int code, const char *call) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    return ddprt_fail(DDPRT_ECOMM, "%.*s failed: %s", (int)strcspn(call, "("), call, text);
}

ddprt_status ddprt_mpi_wait(int count, MPI_Request *requests, MPI_Status *statuses) {
    for (double since = 0;; ddprt_queue_pause(&since)) {
        int done;
        DDPRT_MPI(MPI_Testall(count, requests, &done, statuses));
        if (done)
            break;
    }
    ddprt_queue_note_progress();
    return DDPRT_OK;
}

void *ddprt_workspace(ddprt_span *kept, size_t nbytes) {
    if (!kept->data || nbytes > kept->nbytes) {
        free(kept->data);
        *kept = (ddprt_span){calloc(1, nbytes + 1), nbytes};
    }
    return kept->data;
}

static int piece_of(ddprt_span span, size_t offset) {
    return span.nbytes > offset ? (int)ddprt_least(PIECE_NBYTES, span.nbytes - offset) : 0;
}

/* Moves the piece at `offset` of every span. Sets `posted` to how many messages that took. */
static ddprt_status exchange_pieces(int *posted, ddprt_comm *comm, const ddprt_span *received, const ddprt_span *sent,
                                    size_t offset, MPI_Request *requests, MPI_Status *statuses) {
    int receives = 0;
    for (int hop = 1; hop < comm->size; hop++) {
        int peer = (comm->rank + comm->size - hop) % comm->size, nbytes = piece_of(received[peer], offset);
        if (nbytes)
            DDPRT_MPI(MPI_Irecv(received[peer].data + offset, nbytes, MPI_BYTE, peer, DDPRT_TAG_COLLECTIVE, comm->mpi,
                                &requests[receives++]));
    }
    *posted = receives;
    for (int hop = 1; hop < comm->size; hop++) {
        int peer = (comm->rank + hop) % comm->size, nbytes = piece_of(sent[peer], offset);
        if (nbytes)
            DDPRT_MPI(MPI_Isend(sent[peer].data + offset, nbytes, MPI_BYTE, peer, DDPRT_TAG_COLLECTIVE, comm->mpi,
                                &requests[(*posted)++]));
    }
    if (*posted)
        DDPRT_TRY(ddprt_mpi_wait(*posted, requests, statuses));
    for (int i = 0, nbytes; i < receives; i++) {
        DDPRT_MPI(MPI_Get_count(&statuses[i], MPI_BYTE, &nbytes));
        if (nbytes != piece_of(received[statuses[i].MPI_SOURCE], offset))
            return ddprt_fail(DDPRT_ECOMM, "rank %d sent less than this rank expected", statuses[i].MPI_SOURCE);
    }
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_exchange(ddprt_comm *comm, const ddprt_span *received, const ddprt_span *sent) {
    ddprt_span to_self = received[comm->rank], from_self = sent[comm->rank];
    if (to_self.nbytes && to_self.data != from_self.data)
        memcpy(to_self.data, from_self.data, to_self.nbytes);
    MPI_Request *requests = malloc(sizeof(MPI_Request) * 2 * comm->size);
    MPI_Status *statuses = malloc(sizeof *statuses * 2 * comm->size);
    ddprt_status status = requests && statuses ? DDPRT_OK : ddprt_fail(DDPRT_ENOMEM, "out of memory");
    int posted = 1;
    for (size_t offset = 0; status == DDPRT_OK && posted; offset += PIECE_NBYTES)
        status = exchange_pieces(&posted, comm, received, sent, offset, requests, statuses);
    free((void *)requests);
    free(statuses);
    return status;
}

static ddprt_status exchange_shares(const ddprt_call *call) {
    int size = call->comm->size;
    ddprt_span *spans = calloc(size, 2 * sizeof *spans);
    if (!spans)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    ddprt_call_lay_out(spans, spans + size, call, size);
    ddprt_status status = ddprt_mpi_exchange(call->comm, spans, spans + size);
    free(spans);
    return status;
}

static ddprt_status broadcast(const ddprt_call *call) {
    ddprt_span all = {call->received, call->received_count * ddprt_dtype_nbytes(call->received_dtype)};
    for (size_t offset = 0; offset < all.nbytes; offset += PIECE_NBYTES) {
        MPI_Request request;
        DDPRT_MPI(
            MPI_Ibcast(all.data + offset, piece_of(all, offset), MPI_BYTE, call->root, call->comm->mpi, &request));
        DDPRT_TRY(ddprt_mpi_wait(1, &request, MPI_STATUSES_IGNORE));
    }
    return DDPRT_OK;
}

static ddprt_status start(ddprt_call *call) {
    if (call->wire != DDPRT_F32 && call->kind != DDPRT_CALL_SENDRECV)
        return ddprt_mpi_run_narrowed(call);
    switch (call->kind) {
    case DDPRT_CALL_ALLREDUCE:
    case DDPRT_CALL_REDUCE:
    case DDPRT_CALL_REDUCE_SCATTER: return ddprt_mpi_reduce(call);
    case DDPRT_CALL_BROADCAST: return broadcast(call);
    case DDPRT_CALL_ALLGATHER:
    case DDPRT_CALL_ALLTOALL: return exchange_shares(call);
    case DDPRT_CALL_SENDRECV: return ddprt_mpi_start_sendrecv(call);
    default: return DDPRT_OK;
    }
}

static ddprt_status poll(bool *done, ddprt_call *call) {
    *done = true;
    return call->kind == DDPRT_CALL_SENDRECV ? ddprt_mpi_poll_sendrecv(done, call) : DDPRT_OK;
}

const ddprt_transport ddprt_mpi_transport = {.start = start, .poll = poll};
