/* The collectives: each checks its arguments, and puts work in its root's queue. */
#include <stdio.h>
#include <stdlib.h>

#include "comm/queue.h"
#include "comm/traffic.h"
#include "element.h"
#include "internal/training.h"
#include "tensor/deferred_division.h"

static ddprt_status expect_rank(const ddprt_comm *comm, int rank) {
    if (rank < 0 || rank >= comm->group.size)
        return ddprt_fail(DDPRT_EINVAL, "there is no rank %d: the communicator has %d, counted from 0", rank,
                          comm->group.size);
    return DDPRT_OK;
}

static ddprt_status expect_reduction(const ddprt_tensor *x, ddprt_reduction op) {
    if ((unsigned)op > DDPRT_MAX)
        return ddprt_fail(DDPRT_EINVAL, "there is no reduction %d", (int)op);
    if (op == DDPRT_MEAN && ddprt_is_integer(x->dtype))
        return ddprt_fail(DDPRT_EINVAL, "a mean needs floats, not %s", ddprt_dtype_name(x->dtype));
    return DDPRT_OK;
}

/* `mine`, unless NULL, must be this rank's share. */
static ddprt_status expect_shares(const ddprt_comm *comm, const size_t *counts, const ddprt_tensor *all,
                                  const ddprt_tensor *mine) {
    size_t total = 0;
    for (int rank = 0; rank < comm->group.size; rank++)
        total += ddprt_least(counts[rank], all->count + 1);
    if (total != all->count)
        return ddprt_fail(DDPRT_EINVAL, "the ranks' shares do not add up to the tensor's %zu elements", all->count);
    if (mine && mine->count != counts[comm->group.rank])
        return ddprt_fail(DDPRT_EINVAL, "this rank's share is %zu elements, but its tensor has %zu",
                          counts[comm->group.rank], mine->count);
    return DDPRT_OK;
}

static ddprt_status expect_buffers(const ddprt_call *call, const ddprt_tensor *received, const ddprt_tensor *sent) {
    if ((received && !ddprt_tensor_is_contiguous(received)) || (sent && !ddprt_tensor_is_contiguous(sent)))
        return ddprt_fail(DDPRT_EINVAL, "the tensor is not contiguous: clone it first");
    if (received && sent && received != sent) {
        if (received->device != sent->device)
            return ddprt_fail(DDPRT_EINVAL, "the tensors are on different devices, %s and %s: move one with `to`",
                              ddprt_device_name(sent->device), ddprt_device_name(received->device));
        if (call->kind != DDPRT_CALL_SENDRECV)
            DDPRT_TRY(ddprt_tensor_expect_dtype(received, sent->dtype, "the result"));
        if (ddprt_tensor_overlaps(received, sent))
            return ddprt_fail(DDPRT_EINVAL, "the tensors to send and to receive share memory");
    }
    if (received)
        DDPRT_TRY(ddprt_tensor_claim(received, true));
    return sent ? ddprt_tensor_claim(sent, false) : DDPRT_OK;
}

static const size_t *keep_counts(size_t *kept, const size_t *counts, int size) {
    return counts ? memcpy(kept, counts, size * sizeof *counts) : NULL;
}

static ddprt_device *device_unless_host(const ddprt_tensor *tensor) {
    return tensor && tensor->device->backend.comm_stream ? tensor->device : NULL;
}

static ddprt_device *device_of_data(const ddprt_work *work) {
    return device_unless_host(work->sent ? work->sent : work->received);
}

static ddprt_status take_tensors(ddprt_work *work, const ddprt_call_info *info, const ddprt_tensor *received,
                                 const ddprt_tensor *sent) {
    ddprt_call *call = &work->call;
    if (sent) {
        call->sent = sent->data;
        call->sent_count = sent->count;
        call->dtype = sent->dtype;
        DDPRT_TRY(ddprt_tensor_view(&work->sent, sent, NULL));
    }
    if (received) {
        call->received = received->data;
        call->received_count = received->count;
        DDPRT_TRY(ddprt_tensor_view(&work->received, received, NULL));
    }
    /* Overhead on the host leaves out a device's flag, because reading that would wait for the device. */
    if (!info->flag || call->kind == DDPRT_CALL_SENDRECV ||
        (info->is_overhead && device_unless_host(info->flag) && !device_of_data(work)))
        return DDPRT_OK;
    DDPRT_TRY(ddprt_tensor_expect_flag(info->flag));
    ddprt_finish_deferred_check(); /* which may raise the flag */
    return ddprt_tensor_view(&work->flag, info->flag, NULL);
}

/* The communication stream will wait for what the caller's stream holds now, and for nothing that it is given later. */
static ddprt_status record_ready(ddprt_work *work) {
    ddprt_root *root = work->root;
    work->device = device_of_data(work) ? device_of_data(work) : device_unless_host(work->flag);
    if (!work->device)
        return DDPRT_OK;
    if (!root->has_used_device && root->job.on_device_use)
        root->job.on_device_use();
    root->has_used_device = true;
    work->stream = work->device->backend.comm_stream;
    if (ddprt_work_may_use_nccl(work))
        DDPRT_TRY(ddprt_work_prepare_for_nccl(work));
    return work->stream->record_event(&work->ready, ddprt_device_stream(work->device));
}

static void label_work(ddprt_work *work, const ddprt_call_info *info, int to, int from) {
    const ddprt_call *call = &work->call;
    ddprt_label *label = &work->label;
    *label = (ddprt_label){.kind = call->kind,
                           .op = call->op,
                           .root = call->root,
                           .to = to,
                           .from = from,
                           .sent_dtype = call->dtype,
                           .wire = call->wire,
                           .device = device_of_data(work) ? ddprt_device_name(device_of_data(work)) : NULL,
                           .is_overhead = info->is_overhead,
                           .step = info->step,
                           .bucket = info->bucket};
    label->payload_nbytes = call->sent_count * ddprt_dtype_nbytes(call->dtype == DDPRT_F32 ? call->wire : call->dtype);
    if (work->sent)
        label->sent_shape = work->sent->shape;
    if (work->received) {
        label->received_shape = work->received->shape;
        label->received_dtype = work->received->dtype;
    }
    if (work->is_for_host)
        work->root->gpu_group->count_own(&label->host_collectives);
    ddprt_site_copy(label->site, info->site);
    if (*label->site && work->root->job.last_site)
        ddprt_site_copy(work->root->job.last_site, label->site);
    if (info->subject)
        snprintf(label->subject, sizeof label->subject, "%s", info->subject);
    for (const char *letter = info->subject; letter && *letter; letter++)
        label->details = ddprt_hash_in(label->details, (unsigned char)*letter);
    const size_t *agreed = call->kind == DDPRT_CALL_ALLGATHER        ? call->received_counts
                           : call->kind == DDPRT_CALL_REDUCE_SCATTER ? call->sent_counts
                                                                     : NULL;
    for (int rank = 0; agreed && rank < call->group.size; rank++)
        label->details = ddprt_hash_in(label->details + 1, agreed[rank]);
}

/* Moves the call to the plain communicator. A product cannot be scaled, so it needs bf16's range. */
static void choose_wire(ddprt_call *call, const ddprt_tensor *received, const ddprt_tensor *sent) {
    if (!call->comm->plain)
        return;
    if ((sent && sent->dtype == DDPRT_F32) || (received && received->dtype == DDPRT_F32))
        call->wire = call->op == DDPRT_PRODUCT ? DDPRT_BF16 : call->comm->wire;
    call->comm = call->comm->plain;
}

static ddprt_status prepare(ddprt_work *work, const ddprt_call_info *info, ddprt_tensor *received,
                            const ddprt_tensor *sent) {
    DDPRT_TRY(take_tensors(work, info, received, sent));
    if (work->call.kind == DDPRT_CALL_SPLIT && work->call.color >= 0)
        DDPRT_TRY(ddprt_root_add_comm(&work->split, work->root));
    if (!work->done)
        return record_ready(work);
    return received && received != sent ? ddprt_tensor_transfer(received, sent) : DDPRT_OK;
}

/* `to` and `from` are those of a sendrecv. */
static ddprt_status submit_between(ddprt_work **work, const ddprt_call_info *info, ddprt_call call,
                                   ddprt_tensor *received, int from, const ddprt_tensor *sent, int to) {
    static const ddprt_call_info none;
    info = info ? info : &none;
    ddprt_root *root = call.comm->root;
    if (root->status != DDPRT_OK)
        return ddprt_fail(root->status, "an earlier collective failed: %s", root->failure);
    bool is_divided;
    DDPRT_TRY(ddprt_divide_for_mean(&is_divided, &call, received));
    DDPRT_TRY(expect_buffers(&call, received, sent));
    choose_wire(&call, received, sent);
    call.group = call.comm->group;
    int size = call.group.size;
    ddprt_work *made = calloc(1, sizeof *made + sizeof(size_t) * 2 * size);
    DDPRT_TRY(ddprt_expect_memory(made));
    call.finite_count = info->flag && call.kind == DDPRT_CALL_ALLREDUCE ? &made->finite_count : NULL;
    call.sent_counts = keep_counts(made->counts, call.sent_counts, size);
    call.received_counts = keep_counts(made->counts + size, call.received_counts, size);
    made->root = root;
    made->call = call;
    made->is_divided = is_divided;
    made->label.to = to;
    made->is_checked = !info->is_unchecked || (!sent && !received); /* a barrier is nothing but the check */
    made->done = size == 1 || to == call.group.rank;
    ddprt_status status = prepare(made, info, received, sent);
    if (status != DDPRT_OK) {
        ddprt_tensor_free(made->sent);
        ddprt_tensor_free(made->received);
        ddprt_tensor_free(made->flag);
        free(made);
        return status;
    }
    label_work(made, info, to, from);
    ddprt_traffic_add(made);
    ddprt_queue_add(made);
    *work = made;
    float divisor = is_divided ? ddprt_divisors_of_mean(size).after : 1;
    return divisor == 1 ? DDPRT_OK : ddprt_defer_division(received, divisor);
}

static ddprt_status submit(ddprt_work **work, const ddprt_call_info *info, ddprt_call call, ddprt_tensor *received,
                           const ddprt_tensor *sent) {
    return submit_between(work, info, call, received, DDPRT_NO_RANK, sent, DDPRT_NO_RANK);
}

ddprt_status ddprt_comm_split_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, int color,
                                   int key) {
    ddprt_call call = {.kind = DDPRT_CALL_SPLIT, .comm = comm, .color = color, .key = key};
    return submit(work, info, call, NULL, NULL);
}

ddprt_status ddprt_comm_barrier_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info) {
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_BARRIER, .comm = comm}, NULL, NULL);
}

ddprt_status ddprt_comm_allreduce_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *x, ddprt_reduction op) {
    DDPRT_TRY(expect_reduction(x, op));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_ALLREDUCE, .comm = comm, .op = op}, x, x);
}

ddprt_status ddprt_comm_reduce_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *x,
                                    ddprt_reduction op, int root) {
    DDPRT_TRY(expect_reduction(x, op));
    DDPRT_TRY(expect_rank(comm, root));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_REDUCE, .comm = comm, .op = op, .root = root}, x, x);
}

ddprt_status ddprt_comm_broadcast_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *x, int root) {
    DDPRT_TRY(expect_rank(comm, root));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_BROADCAST, .comm = comm, .root = root}, x, x);
}

ddprt_status ddprt_comm_allgather_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *all, const ddprt_tensor *mine, const size_t *counts) {
    DDPRT_TRY(expect_shares(comm, counts, all, mine));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_ALLGATHER, .comm = comm, .received_counts = counts}, all,
                  mine);
}

ddprt_status ddprt_comm_reduce_scatter_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                            ddprt_tensor *mine, const ddprt_tensor *all, const size_t *counts,
                                            ddprt_reduction op) {
    DDPRT_TRY(expect_reduction(all, op));
    DDPRT_TRY(expect_shares(comm, counts, all, mine));
    ddprt_call call = {.kind = DDPRT_CALL_REDUCE_SCATTER, .comm = comm, .op = op, .sent_counts = counts};
    return submit(work, info, call, mine, all);
}

ddprt_status ddprt_comm_alltoall_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                      ddprt_tensor *received, const size_t *received_counts, const ddprt_tensor *sent,
                                      const size_t *sent_counts) {
    DDPRT_TRY(expect_shares(comm, received_counts, received, NULL));
    DDPRT_TRY(expect_shares(comm, sent_counts, sent, NULL));
    if (received == sent || received_counts[comm->group.rank] != sent_counts[comm->group.rank])
        return ddprt_fail(DDPRT_EINVAL, "it needs two tensors, with equal shares for this rank");
    ddprt_call call = {
        .kind = DDPRT_CALL_ALLTOALL, .comm = comm, .sent_counts = sent_counts, .received_counts = received_counts};
    return submit(work, info, call, received, sent);
}

ddprt_status ddprt_comm_sendrecv_with(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                      ddprt_tensor *received, int from, const ddprt_tensor *sent, int to) {
    if (received == sent)
        return ddprt_fail(DDPRT_EINVAL, "the tensors to send and to receive must be two different ones");
    if (sent)
        DDPRT_TRY(expect_rank(comm, to));
    if (received)
        DDPRT_TRY(expect_rank(comm, from));
    to = sent ? to : DDPRT_NO_RANK;
    from = received ? from : DDPRT_NO_RANK;
    if (to == comm->group.rank || from == comm->group.rank) {
        if (!sent || !received || to != from)
            return ddprt_fail(DDPRT_EINVAL, "a rank can send to itself only in a sendrecv that receives from itself");
        DDPRT_TRY(ddprt_tensor_expect_dtype(received, sent->dtype, "the tensor to receive"));
        DDPRT_TRY(ddprt_tensor_match(sent, received, "the one to receive"));
    }
    ddprt_call call = {.kind = DDPRT_CALL_SENDRECV, .comm = comm};
    return submit_between(work, info, call, received, from, sent, to);
}
