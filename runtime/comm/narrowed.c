/* Collectives of f32 that travel in 16 bits. One that works in place goes in rounds, each with a scale of its own, so
 * that a value is read from memory once and written once. */
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/network.h"
#include "element.h"

enum { ROUND_COUNT = 1 << 18, LEAST_SLICE_COUNT = 1 << 13 };
enum { ROUND_COUNT_BETWEEN_HOSTS = 1 << 23 }; /* the link is idle between two rounds */

static ddprt_status next_round(ddprt_work *work) {
    work->round.first += work->round.call.sent_count;
    work->next_stage = work->round.first < work->call.sent_count ? ddprt_stage_narrowed : ddprt_stage_finish;
    return DDPRT_OK;
}

static ddprt_status widen(ddprt_work *work) {
    const ddprt_call *call = &work->round.call;
    if (ddprt_call_receives(call))
        ddprt_cpu.from_halves(call->received, work->slots[DDPRT_SLOT_DATA].received, call->wire, 1 / work->round.scale,
                              call->received_count);
    ddprt_call_note_result(call, call->received, call->received_count);
    return next_round(work);
}

static ddprt_status narrow(ddprt_work *work) {
    const ddprt_call *call = &work->round.call;
    ddprt_root *root = work->root;
    work->round.scale = call->wire == DDPRT_F16 ? ddprt_f16_scale(work->round.largest, ddprt_call_terms(call)) : 1;
    bool done = false;
    if (call->kind == DDPRT_CALL_ALLREDUCE && root->transport.allreduce_narrowed)
        DDPRT_TRY(root->transport.allreduce_narrowed(&done, call, work->round.scale));
    if (done)
        return next_round(work);
    uint16_t *halves = ddprt_span_reserve(&root->halves, ddprt_call_narrowed_nbytes(call));
    DDPRT_TRY(ddprt_expect_memory(halves));
    if (ddprt_call_sends(call))
        ddprt_cpu.to_halves(halves, call->wire, call->sent, work->round.scale, call->sent_count);
    DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_DATA, ddprt_call_narrowed(call, halves)));
    return ddprt_work_after(work, DDPRT_SLOT_DATA, widen);
}

ddprt_status ddprt_stage_narrowed(ddprt_work *work) {
    ddprt_call *call = &work->round.call;
    *call = work->call;
    if (ddprt_call_is_in_place(call)) {
        if (!call->sent_count)
            return ddprt_stage_finish(work);
        /* The transport cuts a round into a message for each rank, and those must not become tiny. */
        size_t most = (size_t)LEAST_SLICE_COUNT * call->group.size;
        const ddprt_placement *placement = ddprt_comm_placement(call->comm);
        size_t usual = placement && placement->host_count > 1 ? ROUND_COUNT_BETWEEN_HOSTS : ROUND_COUNT;
        most = most > usual ? most : usual;
        call->sent = call->received = (float *)call->received + work->round.first;
        call->sent_count = call->received_count = ddprt_least(most, call->sent_count - work->round.first);
    }
    if (call->wire != DDPRT_F16)
        return narrow(work);
    work->round.largest = ddprt_call_sends(call) ? ddprt_cpu.largest_finite(call->sent, call->sent_count) : 0;
    DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_DATA, ddprt_call_of_max(&work->round.largest, DDPRT_I32, 1)));
    return ddprt_work_after(work, DDPRT_SLOT_DATA, narrow);
}
