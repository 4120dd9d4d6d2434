/* Sends and receives. A label goes ahead of the data, so that the receiver can check it before it posts for the data:
 * Open MPI 5 writes past a buffer that is too short. Neither side holds up the queue. */
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/work.h"
#include "cpu/cpu.h"
#include "element.h"
#include "tensor/tensor.h"

/* Receives may be posted out of order, so the data of each send has a tag of its own. MPI promises tags up to 32767. */
enum { TAG_COUNT = 32768 - DDPRT_TAG_MESSAGE };

typedef struct {
    uint64_t count;
    ddprt_shape shape;
    int tag;
    ddprt_dtype dtype, travels_as;
    float scale;
    char description[DDPRT_TEXT_NBYTES];
} envelope;

typedef struct {
    envelope sent, received;
    uint16_t *sent_halves, *received_halves; /* NULL unless that side travels in 16 bits */
    MPI_Request envelope_arrival;
    bool is_receiving;
    int request_count;
    MPI_Request requests[];
} transfer;

static ddprt_dtype on_wire(const ddprt_call *call, ddprt_dtype dtype) {
    return dtype == DDPRT_F32 ? call->wire : dtype;
}

/* The sender alone picks the scale, and puts it on the envelope. */
static ddprt_status narrow(transfer *moving, const ddprt_call *call) {
    bool sends_halves = call->sent_count && on_wire(call, call->sent_dtype) != call->sent_dtype;
    bool receives_halves = call->received_count && on_wire(call, call->received_dtype) != call->received_dtype;
    if ((sends_halves && !(moving->sent_halves = malloc(call->sent_count * sizeof(uint16_t)))) ||
        (receives_halves && !(moving->received_halves = malloc(call->received_count * sizeof(uint16_t)))))
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    if (sends_halves && call->wire == DDPRT_F16)
        moving->sent.scale = ddprt_f16_scale(ddprt_cpu.largest_finite(call->sent, call->sent_count), 1);
    if (sends_halves)
        ddprt_cpu.to_halves(moving->sent_halves, call->wire, call->sent, moving->sent.scale, call->sent_count);
    return DDPRT_OK;
}

static size_t received_nbytes_of(const ddprt_call *call) {
    return call->received_count * ddprt_dtype_nbytes(on_wire(call, call->received_dtype));
}

static ddprt_status post_receives(transfer *moving, const ddprt_call *call) {
    char *received = moving->received_halves ? (char *)moving->received_halves : call->received;
    size_t nbytes = received_nbytes_of(call);
    moving->is_receiving = true;
    for (size_t offset = 0; offset < nbytes; offset += DDPRT_LARGEST_MESSAGE)
        DDPRT_MPI(MPI_Irecv(received + offset, (int)ddprt_least(DDPRT_LARGEST_MESSAGE, nbytes - offset), MPI_BYTE,
                            call->from, moving->received.tag, call->comm->mpi,
                            &moving->requests[moving->request_count++]));
    return DDPRT_OK;
}

static ddprt_status post(transfer *moving, const ddprt_call *call, size_t sent_nbytes) {
    MPI_Comm mpi = call->comm->mpi;
    const char *sent = moving->sent_halves ? (const char *)moving->sent_halves : call->sent;
    if (call->from != DDPRT_NO_RANK)
        DDPRT_MPI(MPI_Irecv(&moving->received, sizeof(envelope), MPI_BYTE, call->from, DDPRT_TAG_LABEL, mpi,
                            &moving->envelope_arrival));
    /* A synchronous send, so that one which nobody receives is noticed whatever its size. */
    if (call->to != DDPRT_NO_RANK)
        DDPRT_MPI(MPI_Issend(&moving->sent, sizeof(envelope), MPI_BYTE, call->to, DDPRT_TAG_LABEL, mpi,
                             &moving->requests[moving->request_count++]));
    for (size_t offset = 0; offset < sent_nbytes; offset += DDPRT_LARGEST_MESSAGE)
        DDPRT_MPI(MPI_Isend(sent + offset, (int)ddprt_least(DDPRT_LARGEST_MESSAGE, sent_nbytes - offset), MPI_BYTE,
                            call->to, moving->sent.tag, mpi, &moving->requests[moving->request_count++]));
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_start_sendrecv(ddprt_call *call) {
    static unsigned sends;
    size_t sent_nbytes = call->sent_count * ddprt_dtype_nbytes(on_wire(call, call->sent_dtype));
    size_t most_requests = (received_nbytes_of(call) + sent_nbytes) / DDPRT_LARGEST_MESSAGE + 3;
    transfer *moving = calloc(1, sizeof *moving + most_requests * sizeof(MPI_Request));
    if (!moving)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    call->progress = moving;
    moving->envelope_arrival = MPI_REQUEST_NULL;
    moving->sent = (envelope){.count = call->sent_count,
                              .shape = call->label->sent_shape,
                              .tag = DDPRT_TAG_MESSAGE + (int)(sends++ % TAG_COUNT),
                              .dtype = call->sent_dtype,
                              .travels_as = on_wire(call, call->sent_dtype),
                              .scale = 1};
    ddprt_label_describe(moving->sent.description, call->label);
    DDPRT_TRY(narrow(moving, call));
    return post(moving, call, sent_nbytes);
}

/* As in `copy`, a flat tensor matches any with as many elements. */
static bool fits(const envelope *arrived, const ddprt_call *call) {
    const ddprt_shape *shape = &call->label->received_shape;
    return arrived->count == call->received_count && arrived->dtype == call->received_dtype &&
           arrived->travels_as == on_wire(call, call->received_dtype) &&
           (arrived->shape.ndim <= 1 || shape->ndim <= 1 || ddprt_shape_equals(&arrived->shape, shape));
}

ddprt_status ddprt_mpi_poll_sendrecv(bool *done, ddprt_call *call) {
    transfer *moving = call->progress;
    int labelled, finished = 0;
    DDPRT_MPI(MPI_Test(&moving->envelope_arrival, &labelled, MPI_STATUS_IGNORE));
    if (labelled && call->from != DDPRT_NO_RANK && !fits(&moving->received, call))
        return ddprt_fail(DDPRT_ECOMM, "it does not match rank %d's %s", call->from, moving->received.description);
    if (labelled && !moving->is_receiving)
        DDPRT_TRY(post_receives(moving, call));
    if (labelled)
        DDPRT_MPI(MPI_Testall(moving->request_count, moving->requests, &finished, MPI_STATUSES_IGNORE));
    *done = finished;
    if (!finished)
        return DDPRT_OK;
    if (moving->received_halves)
        ddprt_cpu.from_halves(call->received, moving->received_halves, call->wire, 1 / moving->received.scale,
                              call->received_count);
    free(moving->sent_halves);
    free(moving->received_halves);
    free(moving);
    return DDPRT_OK;
}
