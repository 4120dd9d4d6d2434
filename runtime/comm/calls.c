/* The public collectives: each checks its arguments, and puts a call in the queue. */
#include <stdio.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/queue.h"
#include "element.h"
#include "internal/job.h"
#include "job/job.h"
#include "job/watchdog.h"
#include "tensor/tensor.h"

static ddprt_traffic traffic;

const ddprt_traffic *ddprt_comm_traffic(const ddprt_comm *comm) {
    return &traffic;
}

int ddprt_comm_rank(const ddprt_comm *comm) {
    return comm->rank;
}

int ddprt_comm_size(const ddprt_comm *comm) {
    return comm->size;
}

ddprt_status ddprt_comm_with_wire(ddprt_comm **narrowed, ddprt_comm *comm, ddprt_dtype wire) {
    if ((unsigned)wire > DDPRT_BF16)
        return ddprt_fail(DDPRT_EINVAL, "f32 can travel as f32, f16 or bf16, not as %s", ddprt_dtype_name(wire));
    ddprt_comm *plain = comm->plain ? comm->plain : comm;
    if (wire != DDPRT_F32 && !plain->with_wire[wire]) {
        plain->with_wire[wire] = malloc(sizeof *plain);
        if (!plain->with_wire[wire])
            return ddprt_fail(DDPRT_ENOMEM, "out of memory");
        *plain->with_wire[wire] = (ddprt_comm){.rank = plain->rank, .size = plain->size, .plain = plain, .wire = wire};
    }
    *narrowed = wire == DDPRT_F32 ? plain : plain->with_wire[wire];
    return DDPRT_OK;
}

/* Moves the call to the plain communicator. A product cannot be scaled, so it needs bf16's range. */
static void choose_wire(ddprt_call *call, const ddprt_tensor *received, const ddprt_tensor *sent) {
    if (!call->comm->plain)
        return;
    if ((sent && sent->dtype == DDPRT_F32) || (received && received->dtype == DDPRT_F32))
        call->wire = call->op == DDPRT_PRODUCT ? DDPRT_BF16 : call->comm->wire;
    call->comm = call->comm->plain;
}

static ddprt_status expect_rank(const ddprt_comm *comm, int rank) {
    if (rank < 0 || rank >= comm->size)
        return ddprt_fail(DDPRT_EINVAL, "there is no rank %d: the communicator has %d, counted from 0", rank,
                          comm->size);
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
    for (int rank = 0; rank < comm->size; rank++)
        total += ddprt_least(counts[rank], all->count + 1);
    if (total != all->count)
        return ddprt_fail(DDPRT_EINVAL, "the ranks' shares do not add up to the tensor's %zu elements", all->count);
    if (mine && mine->count != counts[comm->rank])
        return ddprt_fail(DDPRT_EINVAL, "this rank's share is %zu elements, but its tensor has %zu", counts[comm->rank],
                          mine->count);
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

static ddprt_status hold_tensors(ddprt_work *work, const ddprt_tensor *received, const ddprt_tensor *sent) {
    ddprt_call *call = &work->call;
    if (sent) {
        call->sent = sent->data;
        call->sent_count = sent->count;
        call->sent_dtype = sent->dtype;
        DDPRT_TRY(ddprt_tensor_view(&work->sent, sent, NULL));
    }
    if (received) {
        call->received = received->data;
        call->received_count = received->count;
        call->received_dtype = received->dtype;
        DDPRT_TRY(ddprt_tensor_view(&work->received, received, NULL));
    }
    return DDPRT_OK;
}

static ddprt_device *device_with_link(const ddprt_tensor *tensor) {
    return tensor && tensor->device->backend.link ? tensor->device : NULL;
}

static ddprt_device *device_of_data(const ddprt_work *work) {
    return device_with_link(work->sent ? work->sent : work->received);
}

/* Fetching a device's flag for a collective on the host means waiting for the device, so the runtime's own do not. */
static ddprt_status hold_flag(ddprt_work *work, const ddprt_call_info *info) {
    if (!info->flag || work->call.kind == DDPRT_CALL_SENDRECV ||
        (info->is_overhead && device_with_link(info->flag) && !device_of_data(work)))
        return DDPRT_OK;
    DDPRT_TRY(ddprt_tensor_expect_flag(info->flag));
    return ddprt_tensor_view(&work->flag, info->flag, NULL);
}

/* The link's stream will wait for what the caller's lane holds now, and for nothing that it is given later. */
static ddprt_status mark_lane(ddprt_work *work) {
    static bool has_used_a_link;
    work->device = device_of_data(work) ? device_of_data(work) : device_with_link(work->flag);
    if (!work->device)
        return DDPRT_OK;
    if (!has_used_a_link)
        ddprt_job_leave_first();
    has_used_a_link = true;
    work->call.link = work->device->backend.link;
    return work->call.link->mark(&work->ready, ddprt_device_stream(work->device));
}

static void label_work(ddprt_work *work, const ddprt_call_info *info) {
    const ddprt_call *call = &work->call;
    const char *subject = info->subject ? info->subject : "";
    work->label.is_overhead = info->is_overhead;
    snprintf(work->label.subject, sizeof work->label.subject, "%s", subject);
    for (; *subject; subject++)
        work->label.details = ddprt_hash_in(work->label.details, (unsigned char)*subject);
    ddprt_job_set_site(info->site);
    work->label.call = *call;
    work->label.device = device_of_data(work) ? ddprt_device_name(device_of_data(work)) : NULL;
    if (work->sent)
        work->label.sent_shape = work->sent->shape;
    if (work->received)
        work->label.received_shape = work->received->shape;
    work->label.position = *ddprt_watchdog_position();
    work->label.position.step = info->step;
    work->label.position.bucket = info->bucket;
    work->call.label = &work->label;
    const size_t *agreed = call->kind == DDPRT_CALL_ALLGATHER        ? call->received_counts
                           : call->kind == DDPRT_CALL_REDUCE_SCATTER ? call->sent_counts
                                                                     : NULL;
    for (int rank = 0; agreed && rank < call->comm->size; rank++)
        work->label.details = ddprt_hash_in(work->label.details + 1, agreed[rank]);
    work->compared = !info->is_unchecked || (!work->sent && !work->received); /* a barrier is nothing but the check */
}

static uint64_t nbytes_on_link(const ddprt_call *call, uint64_t payload) {
    uint64_t size = call->comm->size;
    switch (call->kind) {
    case DDPRT_CALL_ALLREDUCE: return 2 * payload * (size - 1) / size;
    case DDPRT_CALL_ALLGATHER: return payload * (size - 1);
    case DDPRT_CALL_REDUCE_SCATTER:
    case DDPRT_CALL_ALLTOALL: return payload * (size - 1) / size;
    default: return size > 1 ? payload : 0;
    }
}

static void count_traffic(const ddprt_call *call, bool overhead) {
    traffic.collectives++;
    if (overhead)
        return;
    uint64_t payload = ddprt_call_payload_nbytes(call);
    traffic.payload_nbytes += payload;
    traffic.link_nbytes += nbytes_on_link(call, payload);
    traffic.world_collectives += call->kind != DDPRT_CALL_SENDRECV && call->comm->size == ddprt_job_size();
}

/* Makes the work, but does not queue it. */
static ddprt_status prepare(ddprt_work **work, const ddprt_call_info *info, ddprt_call call, ddprt_tensor *received,
                            const ddprt_tensor *sent) {
    static const ddprt_call_info none;
    info = info ? info : &none;
    DDPRT_TRY(expect_buffers(&call, received, sent));
    choose_wire(&call, received, sent);
    int size = call.comm->size;
    ddprt_work *made = calloc(1, sizeof *made + sizeof(size_t) * 2 * size);
    if (!made)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    made->call = call;
    made->call.finite_count = info->flag && call.kind == DDPRT_CALL_ALLREDUCE ? &made->finite_count : NULL;
    made->call.sent_counts = keep_counts(made->counts, call.sent_counts, size);
    made->call.received_counts = keep_counts(made->counts + size, call.received_counts, size);
    ddprt_status status = hold_tensors(made, received, sent);
    if (status == DDPRT_OK)
        status = hold_flag(made, info);
    made->done = size == 1 || (call.kind == DDPRT_CALL_SENDRECV && call.to == call.comm->rank);
    if (status == DDPRT_OK && made->done && received && received != sent)
        status = ddprt_tensor_transfer(received, sent);
    if (status == DDPRT_OK && !made->done)
        status = mark_lane(made);
    made->is_all_computing = call.kind != DDPRT_CALL_SENDRECV && !made->device && ddprt_job_shares_memory();
    if (status != DDPRT_OK) {
        ddprt_tensor_free(made->sent);
        ddprt_tensor_free(made->received);
        ddprt_tensor_free(made->flag);
        free(made);
        return status;
    }
    label_work(made, info);
    count_traffic(&made->call, info->is_overhead);
    *work = made;
    return DDPRT_OK;
}

static ddprt_status submit(ddprt_work **work, const ddprt_call_info *info, ddprt_call call, ddprt_tensor *received,
                           const ddprt_tensor *sent) {
    DDPRT_TRY(prepare(work, info, call, received, sent));
    ddprt_queue_add(*work);
    return DDPRT_OK;
}

static ddprt_status run_to_end(ddprt_work *work) {
    ddprt_queue_add(work);
    ddprt_status status = ddprt_work_wait(work);
    ddprt_work_free(work);
    return status;
}

ddprt_status ddprt_comm_leave(ddprt_comm *world) {
    ddprt_work *work;
    DDPRT_TRY(prepare(&work, NULL, (ddprt_call){.kind = DDPRT_CALL_LEAVE, .comm = world}, NULL, NULL));
    return run_to_end(work);
}

ddprt_status ddprt_comm_split(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, int color, int key) {
    ddprt_comm *made = calloc(1, sizeof *made);
    ddprt_status status = made ? prepare(work, info, (ddprt_call){.kind = DDPRT_CALL_SPLIT, .comm = comm}, NULL, NULL)
                               : ddprt_fail(DDPRT_ENOMEM, "out of memory");
    if (status != DDPRT_OK) {
        free(made);
        return status;
    }
    made->size = 1;
    (*work)->color = color;
    (*work)->key = key;
    (*work)->part = made;
    ddprt_queue_add(*work);
    return DDPRT_OK;
}

ddprt_comm *ddprt_work_group(const ddprt_work *work) {
    return work->done && work->color >= 0 ? work->part : NULL;
}

ddprt_status ddprt_comm_barrier(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info) {
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_BARRIER, .comm = comm}, NULL, NULL);
}

ddprt_status ddprt_comm_allreduce(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *x,
                                  ddprt_reduction op) {
    DDPRT_TRY(expect_reduction(x, op));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_ALLREDUCE, .comm = comm, .op = op}, x, x);
}

ddprt_status ddprt_comm_reduce(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *x,
                               ddprt_reduction op, int root) {
    DDPRT_TRY(expect_reduction(x, op));
    DDPRT_TRY(expect_rank(comm, root));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_REDUCE, .comm = comm, .op = op, .root = root}, x, x);
}

ddprt_status ddprt_comm_broadcast(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *x,
                                  int root) {
    DDPRT_TRY(expect_rank(comm, root));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_BROADCAST, .comm = comm, .root = root}, x, x);
}

ddprt_status ddprt_comm_allgather(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info, ddprt_tensor *all,
                                  const ddprt_tensor *mine, const size_t *counts) {
    DDPRT_TRY(expect_shares(comm, counts, all, mine));
    return submit(work, info, (ddprt_call){.kind = DDPRT_CALL_ALLGATHER, .comm = comm, .received_counts = counts}, all,
                  mine);
}

ddprt_status ddprt_comm_reduce_scatter(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                       ddprt_tensor *mine, const ddprt_tensor *all, const size_t *counts,
                                       ddprt_reduction op) {
    DDPRT_TRY(expect_reduction(all, op));
    DDPRT_TRY(expect_shares(comm, counts, all, mine));
    ddprt_call call = {.kind = DDPRT_CALL_REDUCE_SCATTER, .comm = comm, .op = op, .sent_counts = counts};
    return submit(work, info, call, mine, all);
}

ddprt_status ddprt_comm_alltoall(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                 ddprt_tensor *received, const size_t *received_counts, const ddprt_tensor *sent,
                                 const size_t *sent_counts) {
    DDPRT_TRY(expect_shares(comm, received_counts, received, NULL));
    DDPRT_TRY(expect_shares(comm, sent_counts, sent, NULL));
    if (received == sent || received_counts[comm->rank] != sent_counts[comm->rank])
        return ddprt_fail(DDPRT_EINVAL, "it needs two tensors, with equal shares for this rank");
    ddprt_call call = {
        .kind = DDPRT_CALL_ALLTOALL, .comm = comm, .sent_counts = sent_counts, .received_counts = received_counts};
    return submit(work, info, call, received, sent);
}

ddprt_status ddprt_comm_sendrecv(ddprt_work **work, ddprt_comm *comm, const ddprt_call_info *info,
                                 ddprt_tensor *received, int from, const ddprt_tensor *sent, int to) {
    if (received == sent)
        return ddprt_fail(DDPRT_EINVAL, "the tensors to send and to receive must be two different ones");
    ddprt_call call = {.kind = DDPRT_CALL_SENDRECV,
                       .comm = comm,
                       .to = sent ? to : DDPRT_NO_RANK,
                       .from = received ? from : DDPRT_NO_RANK};
    if (sent)
        DDPRT_TRY(expect_rank(comm, to));
    if (received)
        DDPRT_TRY(expect_rank(comm, from));
    if (call.to == comm->rank || call.from == comm->rank) {
        if (!sent || !received || to != from)
            return ddprt_fail(DDPRT_EINVAL, "a rank can send to itself only in a sendrecv that receives from itself");
        DDPRT_TRY(ddprt_tensor_expect_dtype(received, sent->dtype, "the tensor to receive"));
        DDPRT_TRY(ddprt_tensor_match(sent, received, "the one to receive"));
    }
    return submit(work, info, call, received, sent);
}
