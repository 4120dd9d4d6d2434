/* Sends and receives. A header goes ahead of the data, so that the receiver can check it before it asks for the data:
 * Open MPI 5 writes past a buffer that is too short. Neither side holds up the queue. */
#include <stdlib.h>

#include "comm/comm.h"
#include "cpu/cpu.h"
#include "element.h"

enum { SEND_HEADER, SEND_DATA, RECV_HEADER, RECV_DATA };

/* Headers have the tag 0. Receives of data may start out of order, so each send has another tag for its data. */
enum { DATA_TAGS = 32000 };

typedef struct {
    uint64_t count;
    ddprt_shape shape;
    int tag;
    ddprt_dtype dtype, travels_as;
    float scale;
    char description[DDPRT_TEXT_NBYTES];
} header;

typedef struct {
    header sent, received;
    uint16_t halves[]; /* of what is sent, and then of what is received, if the call has a 16-bit wire */
} transfer;

static ddprt_dtype on_wire(const ddprt_work *work, ddprt_dtype dtype) {
    return dtype == DDPRT_F32 ? work->call.wire : dtype;
}

static ddprt_status start_send(ddprt_work *work, int slot, const void *data, ddprt_dtype dtype, size_t count, int tag) {
    ddprt_call call = {
        .kind = DDPRT_CALL_SEND, .dtype = dtype, .peer = work->label.to, .tag = tag, .sent = data, .sent_count = count};
    return count ? ddprt_work_start_call(work, slot, call) : DDPRT_OK;
}

static ddprt_status start_recv(ddprt_work *work, int slot, void *data, ddprt_dtype dtype, size_t count, int tag) {
    ddprt_call call = {.kind = DDPRT_CALL_RECV,
                       .dtype = dtype,
                       .peer = work->label.from,
                       .tag = tag,
                       .received = data,
                       .received_count = count};
    return count ? ddprt_work_start_call(work, slot, call) : DDPRT_OK;
}

/* The sender alone picks the scale, and puts it in the header. */
static ddprt_status send_both(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    transfer *moving = work->scratch;
    header *sent = &moving->sent;
    *sent = (header){.count = call->sent_count,
                     .shape = work->label.sent_shape,
                     .tag = 1 + (int)(call->comm->sends++ % DATA_TAGS),
                     .dtype = call->dtype,
                     .travels_as = on_wire(work, call->dtype),
                     .scale = 1};
    ddprt_label_describe(sent->description, &work->label);
    bool is_narrowed = sent->travels_as != sent->dtype;
    if (is_narrowed && call->wire == DDPRT_F16)
        sent->scale = ddprt_f16_scale(ddprt_cpu.largest_finite(call->sent, call->sent_count), 1);
    if (is_narrowed)
        ddprt_cpu.to_halves(moving->halves, call->wire, call->sent, sent->scale, call->sent_count);
    DDPRT_TRY(start_send(work, SEND_HEADER, sent, DDPRT_U8, sizeof *sent, 0));
    return start_send(work, SEND_DATA, is_narrowed ? moving->halves : call->sent, sent->travels_as, sent->count,
                      sent->tag);
}

static ddprt_status widen(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    const transfer *moving = work->scratch;
    ddprt_cpu.from_halves(call->received, moving->halves + call->sent_count, call->wire, 1 / moving->received.scale,
                          call->received_count);
    return ddprt_stage_finish(work);
}

/* As in `copy`, a flat tensor matches any with as many elements. */
static bool fits(const header *arrived, const ddprt_work *work) {
    const ddprt_label *label = &work->label;
    return arrived->count == work->call.received_count && arrived->dtype == label->received_dtype &&
           arrived->travels_as == on_wire(work, label->received_dtype) &&
           (arrived->shape.ndim <= 1 || label->received_shape.ndim <= 1 ||
            ddprt_shape_equals(&arrived->shape, &label->received_shape));
}

static ddprt_status receive_data(ddprt_work *work) {
    transfer *moving = work->scratch;
    const header *arrived = &moving->received;
    if (!fits(arrived, work))
        return ddprt_fail(DDPRT_ECOMM, "it does not match rank %d's %s", work->label.from, arrived->description);
    bool is_narrowed = arrived->travels_as != arrived->dtype;
    void *data = is_narrowed ? moving->halves + work->call.sent_count : work->call.received;
    DDPRT_TRY(start_recv(work, RECV_DATA, data, arrived->travels_as, arrived->count, arrived->tag));
    return ddprt_work_after(work, RECV_DATA, is_narrowed ? widen : ddprt_stage_finish);
}

ddprt_status ddprt_stage_sendrecv(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    size_t half_count = call->wire == DDPRT_F32 ? 0 : call->sent_count + call->received_count;
    transfer *moving = work->scratch = calloc(1, sizeof *moving + half_count * sizeof(uint16_t));
    DDPRT_TRY(ddprt_expect_memory(moving));
    work->lets_later_start = true;
    if (work->label.to != DDPRT_NO_RANK)
        DDPRT_TRY(send_both(work));
    if (work->label.from == DDPRT_NO_RANK)
        return ddprt_stage_finish(work);
    DDPRT_TRY(start_recv(work, RECV_HEADER, &moving->received, DDPRT_U8, sizeof(header), 0));
    return ddprt_work_after(work, RECV_HEADER, receive_data);
}
