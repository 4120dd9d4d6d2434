/* Starting a collective: the cross-rank check, the carried flag, and the choice of a transport. */
#include "comm/comm.h"
#include "comm/queue.h"
#include "comm/work.h"
#include "job/watchdog.h"
#include "tensor/tensor.h"

uint64_t ddprt_hash_in(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return hash ^ (hash >> 29);
}

static uint64_t signature_of(const ddprt_label *label) {
    const ddprt_call *call = &label->call;
    bool equal_shapes = call->kind != DDPRT_CALL_ALLGATHER && call->kind != DDPRT_CALL_ALLTOALL;
    uint64_t fields[] = {call->kind,           call->op,
                         call->root,           call->sent_dtype,
                         call->wire,           equal_shapes ? label->sent_shape.ndim : 0,
                         label->details,       label->is_overhead,
                         label->position.step, label->position.bucket,
                         label->device != NULL};
    uint64_t hash = 1;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        hash = ddprt_hash_in(hash, fields[i]);
    for (int dim = 0; equal_shapes && dim < label->sent_shape.ndim; dim++)
        hash = ddprt_hash_in(hash, label->sent_shape.sizes[dim]);
    return hash;
}

static ddprt_status split(ddprt_work *work) {
    ddprt_comm *part = work->part;
    DDPRT_MPI(
        MPI_Comm_split(work->call.comm->mpi, work->color < 0 ? MPI_UNDEFINED : work->color, work->key, &part->mpi));
    if (work->color >= 0) {
        DDPRT_MPI(MPI_Comm_rank(part->mpi, &part->rank));
        DDPRT_MPI(MPI_Comm_size(part->mpi, &part->size));
    }
    return DDPRT_OK;
}

/* A rank's word in the check. Under OR, a bit that is set in both the signature and its complement is one that some
 * ranks have and others lack. */
typedef struct {
    uint64_t signature, complement, flag;
} vote;

/* The runner's. It is on no stack, since MPI may still write to it after a transport has failed beside it. */
static struct {
    vote mine, all;
    MPI_Request request;
} ballot;

static ddprt_status cast(const ddprt_work *work, bool flag) {
    uint64_t signature = signature_of(&work->label);
    ballot.mine = (vote){signature, ~signature, flag};
    DDPRT_MPI(
        MPI_Iallreduce(&ballot.mine, &ballot.all, 3, MPI_UINT64_T, MPI_BOR, work->call.comm->mpi, &ballot.request));
    return DDPRT_OK;
}

static ddprt_status count(const ddprt_work *work) {
    DDPRT_TRY(ddprt_mpi_wait(1, &ballot.request, MPI_STATUSES_IGNORE));
    if (work->compared && (ballot.all.signature & ballot.all.complement))
        ddprt_watchdog_end_job(DDPRT_TROUBLE_MISMATCH, "");
    return DDPRT_OK;
}

static ddprt_status compare(const ddprt_work *work) {
    DDPRT_TRY(cast(work, false));
    return count(work);
}

static ddprt_status choose_transport(ddprt_work *work) {
    ddprt_comm *comm = work->call.comm;
    /* On NCCL's stream a send would hold up everything after it until its receive had been reached. */
    if (!work->label.device || work->call.kind == DDPRT_CALL_SENDRECV) {
        work->transport = work->label.device ? &ddprt_staged_transport : &ddprt_mpi_transport;
        return DDPRT_OK;
    }
    if (!comm->device_transport) {
        /* The choice blocks, so all ranks must be here: not at another call, nor sending to this one. */
        DDPRT_TRY(compare(work));
        DDPRT_TRY(ddprt_comm_choose_device_transport(comm, work->call.link));
    }
    work->transport = comm->device_transport;
    return DDPRT_OK;
}

static ddprt_status start_call(ddprt_work *work) {
    /* NCCL may block until the other ranks have come. Unchecked, one may still be sending to this rank. */
    if (work->transport == &ddprt_direct_transport && !work->compared)
        return ddprt_queue_start_blocking(work);
    return work->call.kind == DDPRT_CALL_SPLIT ? split(work) : work->transport->start(&work->call);
}

static ddprt_status start_with_flag_in_check(ddprt_work *work) {
    int32_t *flag = (int32_t *)work->flag->data, is_up;
    bool is_on_host = work->flag->device->backend.is_host;
    if (is_on_host)
        is_up = __atomic_load_n(flag, __ATOMIC_RELAXED);
    else
        DDPRT_TRY(ddprt_staged_read_flag(&is_up, work->call.link, flag));
    DDPRT_TRY(cast(work, is_up));
    if (!work->compared) /* the flag then travels beside the data, and adds no wait */
        DDPRT_TRY(start_call(work));
    DDPRT_TRY(count(work));
    if (ballot.all.flag && is_on_host)
        __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
    else if (ballot.all.flag)
        DDPRT_TRY(ddprt_staged_raise_flag(work->call.link, flag));
    return work->compared ? start_call(work) : DDPRT_OK;
}

ddprt_status ddprt_work_start(ddprt_work *work) {
    if (work->ready) {
        DDPRT_TRY(work->call.link->follow(work->ready));
        work->call.link->forget(work->ready);
    }
    DDPRT_TRY(choose_transport(work));
    if (work->flag && work->transport == &ddprt_direct_transport && !work->flag->device->backend.is_host)
        work->call.device_flag = (int32_t *)work->flag->data;
    else if (work->flag)
        return start_with_flag_in_check(work);
    if (work->compared && work->call.kind != DDPRT_CALL_SENDRECV)
        DDPRT_TRY(compare(work));
    return start_call(work);
}
