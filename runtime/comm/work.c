/* The stages of a collective, in order: the cross-rank check with the flag, the copy to the host, the transport's call,
 * and the copy back. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"

ddprt_status ddprt_work_advance(bool *done, ddprt_work *work) {
    *done = false;
    for (;;) {
        for (int slot = 0; slot < DDPRT_SLOT_COUNT; slot++) {
            bool has_ended = false;
            if (work->running >> slot & 1)
                DDPRT_TRY(work->root->transport.poll(&has_ended, &work->slots[slot]));
            work->running &= ~((unsigned)has_ended << slot);
        }
        bool reached = true;
        if (work->event)
            DDPRT_TRY(work->stream->query_event(&reached, work->event));
        if (work->until)
            DDPRT_TRY(work->until(&reached, work));
        if (!reached || (work->running & work->needed))
            return DDPRT_OK;
        if (work->event)
            work->stream->destroy_event(work->event);
        ddprt_stage *stage = work->next_stage;
        work->event = NULL;
        work->until = NULL;
        work->next_stage = NULL;
        work->needed = 0;
        ddprt_transport_note_progress(&work->call);
        *done = !stage;
        if (!stage)
            return DDPRT_OK;
        DDPRT_TRY(stage(work));
    }
}

void ddprt_work_clean_up(ddprt_work *work) {
    /* Failed work may still have copies queued, which must not reach memory that is then reused. */
    for (bool reached = !work->event; !reached && work->stream->query_event(&reached, work->event) == DDPRT_OK;)
        sched_yield();
    ddprt_block *blocks[] = {work->pinned.sent, work->pinned.received, work->pinned.flag};
    for (int i = 0; i < 3; i++)
        if (blocks[i])
            ddprt_allocator_give(&work->root->pinned, blocks[i]);
    if (work->ready)
        work->stream->destroy_event(work->ready);
    if (work->event)
        work->stream->destroy_event(work->event);
    free(work->scratch);
}

ddprt_status ddprt_work_start_call(ddprt_work *work, int slot, ddprt_call call) {
    call.comm = work->call.comm;
    call.group = work->call.group;
    work->slots[slot] = call;
    work->running |= 1U << slot;
    return work->root->transport.start(&work->slots[slot]);
}

ddprt_status ddprt_work_after(ddprt_work *work, int slot, ddprt_stage *next) {
    work->needed = 1U << slot;
    work->next_stage = next;
    return DDPRT_OK;
}

/* Runs `next` when the communication stream has done all that it holds now. */
static ddprt_status after_copies(ddprt_work *work, ddprt_stage *next) {
    work->next_stage = next;
    return work->stream->record_event(&work->event, NULL);
}

ddprt_status ddprt_work_gather(ddprt_work *work, const void *mine, size_t nbytes, ddprt_stage *next) {
    size_t size = work->call.group.size, padded = (nbytes * (size + 1) + 7) / 8 * 8;
    char *all = work->scratch = malloc(padded + size * sizeof(size_t));
    DDPRT_TRY(ddprt_expect_memory(all));
    size_t *counts = (size_t *)(all + padded);
    for (size_t rank = 0; rank < size; rank++)
        counts[rank] = nbytes;
    ddprt_call call = {.kind = DDPRT_CALL_ALLGATHER,
                       .dtype = DDPRT_U8,
                       .sent = memcpy(all + nbytes * size, mine, nbytes),
                       .received = all,
                       .sent_count = nbytes,
                       .received_count = nbytes * size,
                       .received_counts = counts};
    DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_DATA, call));
    return ddprt_work_after(work, DDPRT_SLOT_DATA, next);
}

static ddprt_status take_pinned(ddprt_block **block, const ddprt_work *work, size_t nbytes) {
    ddprt_root *root = work->root;
    root->pinned_source =
        (ddprt_backend){.is_host = true, .allocate = work->stream->allocate_pinned, .free = work->stream->free_pinned};
    return ddprt_allocator_take(block, &root->pinned, &root->pinned_source, 0, nbytes);
}

static size_t nbytes_of(const ddprt_tensor *tensor) {
    return tensor ? tensor->count * ddprt_dtype_nbytes(tensor->dtype) : 0;
}

static bool needs_route(const ddprt_work *work) {
    return work->label.device && work->call.comm->route == DDPRT_ROUTE_UNCHOSEN && work->root->job.uses_nccl;
}

/* The flag as the host can address it. NULL if the check does not carry one. */
static int32_t *flag_on_host(const ddprt_work *work) {
    if (!work->flag || work->is_flag_with_nccl)
        return NULL;
    return work->pinned.flag ? work->pinned.flag->data : (int32_t *)work->flag->data;
}

/* The largest complement belongs to the smallest signature, so the two match only if all signatures are equal. */
bool ddprt_work_has_matched(const ddprt_work *work) {
    return work->check[0] == ~work->check[1];
}

static ddprt_status compare(ddprt_work *work) {
    if (work->is_checked && !ddprt_work_has_matched(work))
        return ddprt_stage_explain_mismatch(work);
    return needs_route(work) ? ddprt_stage_choose_route(work) : ddprt_stage_move(work);
}

static void sign(ddprt_work *work) {
    work->check[0] = (int64_t)ddprt_label_signature(&work->label);
    work->check[1] = ~work->check[0];
}

static ddprt_status only_compare(ddprt_work *work) {
    return ddprt_work_has_matched(work) ? DDPRT_OK : ddprt_stage_explain_mismatch(work);
}

ddprt_status ddprt_stage_only_check(ddprt_work *work) {
    sign(work);
    DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_CHECK, ddprt_call_of_max(work->check, DDPRT_I64, 3)));
    return ddprt_work_after(work, DDPRT_SLOT_CHECK, only_compare);
}

static ddprt_status start_check(ddprt_work *work) {
    /* Connecting NCCL blocks, so all ranks must first be here: not at another call, nor sending to this rank. */
    bool waits = work->is_checked || needs_route(work);
    const int32_t *flag = flag_on_host(work);
    if (waits || flag) {
        sign(work);
        work->check[2] = flag && __atomic_load_n(flag, __ATOMIC_RELAXED);
        bool done = false, is_plain = !work->label.device && work->call.wire == DDPRT_F32;
        if (work->root->check_and_allreduce && work->is_checked && is_plain && work->call.kind == DDPRT_CALL_ALLREDUCE)
            DDPRT_TRY(work->root->check_and_allreduce(&done, work));
        if (done)
            return ddprt_work_has_matched(work) ? ddprt_stage_finish(work) : ddprt_stage_explain_mismatch(work);
        DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_CHECK, ddprt_call_of_max(work->check, DDPRT_I64, 3)));
    }
    /* In an unchecked call the flag travels beside the data, and adds no wait. */
    return waits ? ddprt_work_after(work, DDPRT_SLOT_CHECK, compare) : ddprt_stage_move(work);
}

ddprt_status ddprt_stage_begin(ddprt_work *work) {
    if (work->ready)
        DDPRT_TRY(work->stream->wait_event(work->ready));
    if (work->call.kind == DDPRT_CALL_SENDRECV)
        return ddprt_stage_move(work);
    if (!work->flag || work->flag->device->backend.is_host)
        return start_check(work);
    work->is_flag_with_nccl = work->label.device && work->call.comm->route == DDPRT_ROUTE_NCCL;
    if (work->is_flag_with_nccl)
        return start_check(work);
    DDPRT_TRY(take_pinned(&work->pinned.flag, work, sizeof(int32_t)));
    DDPRT_TRY(work->stream->copy(work->pinned.flag->data, work->flag->data, sizeof(int32_t)));
    return after_copies(work, start_check);
}

static ddprt_status move_on_host(ddprt_work *work) {
    if (work->call.kind == DDPRT_CALL_SENDRECV)
        return ddprt_stage_sendrecv(work);
    if (work->call.wire != DDPRT_F32)
        return ddprt_stage_narrowed(work);
    if (work->call.kind != DDPRT_CALL_BARRIER) /* a barrier is nothing but the check */
        DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_DATA, work->call));
    return ddprt_stage_finish(work);
}

ddprt_status ddprt_stage_move(ddprt_work *work) {
    if (!work->label.device)
        return move_on_host(work);
    /* On NCCL's stream a lone send would hold up everything after it until the peer had reached its receive. */
    if (work->call.comm->route != DDPRT_ROUTE_NCCL || !ddprt_work_may_use_nccl(work))
        return ddprt_stage_copy_to_host(work);
    return work->call.kind == DDPRT_CALL_SENDRECV ? ddprt_stage_offer_nccl(work) : ddprt_stage_launch_nccl(work);
}

ddprt_status ddprt_stage_copy_to_host(ddprt_work *work) {
    ddprt_call *call = &work->call;
    DDPRT_TRY(take_pinned(&work->pinned.sent, work, nbytes_of(work->sent)));
    call->sent = call->received = work->pinned.sent->data;
    if (!ddprt_call_is_in_place(call)) {
        DDPRT_TRY(take_pinned(&work->pinned.received, work, nbytes_of(work->received)));
        call->received = work->pinned.received->data;
    }
    if (!call->sent_count || !ddprt_call_sends(call))
        return move_on_host(work);
    DDPRT_TRY(work->stream->copy(work->pinned.sent->data, work->sent->data, nbytes_of(work->sent)));
    return after_copies(work, move_on_host);
}

static ddprt_status deliver(ddprt_work *work) {
    const ddprt_call *call = &work->call;
    if (work->split)
        work->split->group = work->slots[DDPRT_SLOT_DATA].split;
    bool is_raised = flag_on_host(work) && work->check[2];
    if (is_raised)
        __atomic_store_n(flag_on_host(work), 1, __ATOMIC_RELAXED);
    bool uploads_flag = is_raised && work->pinned.flag;
    if (uploads_flag)
        DDPRT_TRY(work->stream->copy(work->flag->data, work->pinned.flag->data, sizeof(int32_t)));
    if (work->pinned.sent && call->received_count && ddprt_call_receives(call))
        DDPRT_TRY(work->stream->copy(work->received->data, call->received, nbytes_of(work->received)));
    work->lets_later_start = true;
    return uploads_flag || work->pinned.sent ? after_copies(work, NULL) : DDPRT_OK;
}

ddprt_status ddprt_stage_finish(ddprt_work *work) {
    work->needed = work->running;
    work->next_stage = deliver;
    return DDPRT_OK;
}
