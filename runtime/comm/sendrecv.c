/* Sends and receives. A header goes ahead of the data, so that the receiver can check it before it asks for the data:
 * Open MPI 5 writes past a buffer that is too short. Neither side holds up the queue. */
#include "comm/sendrecv.h"

#include <stdlib.h>

#include "cpu/cpu.h"
#include "element.h"

enum { MOST_TAG = 32000 };

_Static_assert(DDPRT_RECV_DATA + 1 == (int)DDPRT_SLOT_COUNT, "a work has a slot for each message");

static ddprt_dtype on_wire(const ddprt_work *work, ddprt_dtype dtype) {
    return dtype == DDPRT_F32 ? work->call.wire : dtype;
}

static ddprt_status start_send(ddprt_work *work, int slot, int to, int tag, const void *data, ddprt_dtype dtype,
                               size_t count) {
    ddprt_call call = {
        .kind = DDPRT_CALL_SEND, .dtype = dtype, .peer = to, .tag = tag, .sent = data, .sent_count = count};
    return count ? ddprt_work_start_call(work, slot, call) : DDPRT_OK;
}

static ddprt_status start_recv(ddprt_work *work, int slot, int from, int tag, void *data, ddprt_dtype dtype,
                               size_t count) {
    ddprt_call call = {
        .kind = DDPRT_CALL_RECV, .dtype = dtype, .peer = from, .tag = tag, .received = data, .received_count = count};
    return count ? ddprt_work_start_call(work, slot, call) : DDPRT_OK;
}

ddprt_status ddprt_transfer_send(ddprt_work *work, int slot, int to, int tag, const void *data, size_t nbytes) {
    return start_send(work, slot, to, tag, data, DDPRT_U8, nbytes);
}

ddprt_status ddprt_transfer_recv(ddprt_work *work, int slot, int from, int tag, void *data, size_t nbytes) {
    return start_recv(work, slot, from, tag, data, DDPRT_U8, nbytes);
}

ddprt_status ddprt_transfer_open(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    size_t half_count = call->wire == DDPRT_F32 ? 0 : call->sent_count + call->received_count;
    if (work->scratch)
        return DDPRT_OK;
    ddprt_transfer *moving = work->scratch = malloc(sizeof *moving + half_count * sizeof(uint16_t));
    DDPRT_TRY(ddprt_expect_memory(moving));
    memset(moving, 0, sizeof *moving);
    return DDPRT_OK;
}

void ddprt_transfer_describe(ddprt_header *header, ddprt_work *work) {
    const ddprt_call *call = &work->call;
    *header =
        (ddprt_header){.count = call->sent_count,
                       .shape = work->label.sent_shape,
                       .tag = 1 + (int)(call->comm->sends++ % (MOST_TAG / DDPRT_TAGS_OF_SEND)) * DDPRT_TAGS_OF_SEND,
                       .dtype = call->dtype,
                       .travels_as = on_wire(work, call->dtype),
                       .scale = 1,
                       .host_collectives = work->label.host_collectives};
    ddprt_label_describe(header->description, &work->label);
}

/* The sender alone picks the scale, and puts it in the header. */
static ddprt_status send_both(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    ddprt_transfer *moving = work->scratch;
    ddprt_header *sent = &moving->sent;
    ddprt_transfer_describe(sent, work);
    bool is_narrowed = sent->travels_as != sent->dtype;
    if (is_narrowed && call->wire == DDPRT_F16)
        sent->scale = ddprt_f16_scale(ddprt_cpu.largest_finite(call->sent, call->sent_count), 1);
    if (is_narrowed)
        ddprt_cpu.to_halves(moving->halves, call->wire, call->sent, sent->scale, call->sent_count);
    int to = work->label.to, tag = moving->out.has_begun ? moving->offer.tag + DDPRT_TAG_HEADER : 0;
    DDPRT_TRY(ddprt_transfer_send(work, DDPRT_SEND_HEADER, to, tag, sent, sizeof *sent));
    return start_send(work, DDPRT_SEND_DATA, to, sent->tag + DDPRT_TAG_DATA, is_narrowed ? moving->halves : call->sent,
                      sent->travels_as, sent->count);
}

static ddprt_status widen(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    const ddprt_transfer *moving = work->scratch;
    ddprt_cpu.from_halves(call->received, moving->halves + call->sent_count, call->wire, 1 / moving->received.scale,
                          call->received_count);
    return ddprt_stage_finish(work);
}

/* As in `copy`, a flat tensor matches any with as many elements. */
static ddprt_status expect_fit(const ddprt_header *arrived, const ddprt_work *work) {
    const ddprt_label *label = &work->label;
    bool fits = arrived->count == work->call.received_count && arrived->dtype == label->received_dtype &&
                arrived->travels_as == on_wire(work, label->received_dtype) &&
                (arrived->shape.ndim <= 1 || label->received_shape.ndim <= 1 ||
                 ddprt_shape_equals(&arrived->shape, &label->received_shape));
    return fits ? DDPRT_OK
                : ddprt_fail(DDPRT_ECOMM, "it does not match rank %d's %s", label->from, arrived->description);
}

static ddprt_status receive_data(ddprt_work *work) {
    ddprt_transfer *moving = work->scratch;
    const ddprt_header *arrived = &moving->received;
    DDPRT_TRY(expect_fit(arrived, work));
    bool is_narrowed = arrived->travels_as != arrived->dtype;
    void *data = is_narrowed ? moving->halves + work->call.sent_count : work->call.received;
    DDPRT_TRY(start_recv(work, DDPRT_RECV_DATA, work->label.from, arrived->tag + DDPRT_TAG_DATA, data,
                         arrived->travels_as, arrived->count));
    return ddprt_work_after(work, DDPRT_RECV_DATA, is_narrowed ? widen : ddprt_stage_finish);
}

ddprt_status ddprt_transfer_reply(ddprt_work *work, bool accepts) {
    ddprt_transfer *moving = work->scratch;
    int from = work->label.from, tag = moving->received.tag;
    DDPRT_TRY(expect_fit(&moving->received, work));
    moving->in.has_ended = true;
    moving->in.reply = accepts;
    DDPRT_TRY(ddprt_transfer_recv(work, DDPRT_RECV_DECISION, from, tag + DDPRT_TAG_DECISION, &moving->in.decision, 1));
    return ddprt_transfer_send(work, DDPRT_SEND_REPLY, from, tag + DDPRT_TAG_REPLY, &moving->in.reply, 1);
}

static ddprt_status read_first_message(ddprt_work *work) {
    ddprt_transfer *moving = work->scratch;
    ddprt_header *arrived = &moving->received;
    if (!arrived->is_offer)
        return receive_data(work);
    if (!moving->in.has_ended)
        DDPRT_TRY(ddprt_transfer_reply(work, false));
    DDPRT_TRY(ddprt_transfer_recv(work, DDPRT_RECV_HEADER, work->label.from, arrived->tag + DDPRT_TAG_HEADER, arrived,
                                  sizeof *arrived));
    return ddprt_work_after(work, DDPRT_RECV_HEADER, receive_data);
}

ddprt_status ddprt_transfer_listen(ddprt_work *work) {
    ddprt_transfer *moving = work->scratch;
    if (moving->in.has_begun)
        return DDPRT_OK;
    moving->in.has_begun = true;
    return ddprt_transfer_recv(work, DDPRT_RECV_HEADER, work->label.from, 0, &moving->received, sizeof(ddprt_header));
}

ddprt_status ddprt_stage_sendrecv(ddprt_work *work) {
    DDPRT_TRY(ddprt_transfer_open(work));
    const ddprt_transfer *moving = work->scratch;
    work->lets_later_start = true;
    if (work->label.to != DDPRT_NO_RANK && !moving->out.is_over_nccl)
        DDPRT_TRY(send_both(work));
    if (work->label.from == DDPRT_NO_RANK || moving->in.is_over_nccl)
        return ddprt_stage_finish(work);
    DDPRT_TRY(ddprt_transfer_listen(work));
    return ddprt_work_after(work, DDPRT_RECV_HEADER, read_first_message);
}
