/* A sendrecv of device memory as one NCCL group.
 *
 * NCCL's stream runs in order, so a message there holds up all later collectives until its other end is queued. That is
 * safe only if both ends are at the front of their queues at once. So the sender offers, the receiver replies, and the
 * sender decides, while both hold up their queues. A peer that does not come may be waiting for a later call of this
 * rank's, so the wait for it is short. A half that NCCL does not get is staged, and arrives with the same bits. */
#include <math.h>

#include "comm/pending.h"
#include "comm/sendrecv.h"

/* The wait is a second at first. It shrinks when it is in vain, down to a millisecond, and grows back when not. */
enum { MOST_HALVINGS = 10 };

static bool has_ended(const ddprt_work *work, int slot) {
    return !(work->running >> slot & 1);
}

/* A peer that stages may make its send and its receive one after the other. */
static bool has_peer_that_stages(const ddprt_work *work) {
    const ddprt_transfer *moving = work->scratch;
    return (has_ended(work, DDPRT_RECV_HEADER) && !moving->received.is_offer) ||
           (has_ended(work, DDPRT_RECV_REPLY) && !moving->out.reply);
}

/* Launching may block, so it needs the peers to have had all that they wait for. */
static ddprt_status negotiate(bool *is_over, ddprt_work *work) {
    ddprt_transfer *moving = work->scratch;
    bool is_late = ddprt_seconds() - work->started > ldexp(1, -work->root->sendrecv_halvings);
    bool gives_up = is_late || has_peer_that_stages(work), has_reply = has_ended(work, DDPRT_RECV_REPLY);
    if (!moving->out.has_ended && (has_reply || gives_up)) {
        moving->out.has_ended = true;
        moving->out.decision = has_reply && moving->out.reply;
        DDPRT_TRY(ddprt_transfer_send(work, DDPRT_SEND_DECISION, work->label.to, moving->offer.tag + DDPRT_TAG_DECISION,
                                      &moving->out.decision, 1));
    }
    /* Under a host, the script's own collectives must not fall between the two ends either. */
    if (!moving->in.has_ended && has_ended(work, DDPRT_RECV_HEADER) && moving->received.is_offer)
        DDPRT_TRY(ddprt_transfer_reply(work, moving->received.host_collectives == work->label.host_collectives));
    bool is_out_settled = moving->out.has_ended && (!moving->out.decision || has_ended(work, DDPRT_SEND_DECISION));
    bool is_in_settled = moving->in.has_ended ? !moving->in.reply || has_ended(work, DDPRT_RECV_DECISION) : gives_up;
    *is_over = is_out_settled && is_in_settled;
    if (!*is_over)
        return DDPRT_OK;
    moving->out.is_over_nccl = moving->out.decision;
    moving->in.is_over_nccl = moving->in.reply && moving->in.decision;
    bool was_in_vain = is_late && !(moving->out.is_over_nccl && moving->in.is_over_nccl);
    int halvings = work->root->sendrecv_halvings + (was_in_vain ? 2 : -1);
    work->root->sendrecv_halvings = halvings < 0 ? 0 : halvings > MOST_HALVINGS ? MOST_HALVINGS : halvings;
    return DDPRT_OK;
}

static ddprt_status launch_agreed(ddprt_work *work) {
    const ddprt_transfer *moving = work->scratch;
    ddprt_call *call = &work->call, send = *call, recv = *call;
    send.peer = work->label.to;
    send.sent_count = moving->out.is_over_nccl ? call->sent_count : 0;
    send.wire = send.dtype == DDPRT_F32 ? call->wire : DDPRT_F32;
    recv.peer = work->label.from;
    recv.received_count = moving->in.is_over_nccl ? call->received_count : 0;
    recv.dtype = work->label.received_dtype;
    recv.wire = recv.dtype == DDPRT_F32 ? call->wire : DDPRT_F32;
    if (send.sent_count || recv.received_count) {
        /* A call that was made before NCCL had connected has no scratch yet. */
        DDPRT_TRY(work->stream->reserve(call->comm->peers, call));
        DDPRT_TRY(work->stream->sendrecv(call->comm->peers, &send, &recv));
        DDPRT_TRY(ddprt_pending_begin(work));
    }
    work->has_left_nccl = true;
    call->sent_count -= send.sent_count; /* what is left is staged */
    call->received_count -= recv.received_count;
    return moving->out.is_over_nccl && moving->in.is_over_nccl ? ddprt_stage_finish(work)
                                                               : ddprt_stage_copy_to_host(work);
}

ddprt_status ddprt_stage_offer_nccl(ddprt_work *work) {
    DDPRT_TRY(ddprt_transfer_open(work));
    ddprt_transfer *moving = work->scratch;
    ddprt_header *offer = &moving->offer;
    ddprt_transfer_describe(offer, work);
    offer->is_offer = moving->out.has_begun = true;
    DDPRT_TRY(ddprt_transfer_listen(work));
    DDPRT_TRY(ddprt_transfer_recv(work, DDPRT_RECV_REPLY, work->label.to, offer->tag + DDPRT_TAG_REPLY,
                                  &moving->out.reply, 1));
    DDPRT_TRY(ddprt_transfer_send(work, DDPRT_SEND_OFFER, work->label.to, 0, offer, sizeof *offer));
    work->until = negotiate;
    work->next_stage = launch_agreed;
    return DDPRT_OK;
}
