/* The cross-rank check that comes before every collective, and the words for a call in messages. */
#include <inttypes.h>
#include <stdio.h>

#include "comm/comm.h"
#include "comm/watchdog.h"
#include "comm/work.h"
#include "tensor/tensor.h"

void ddprt_position_describe(char *text, size_t nbytes, const ddprt_position *position) {
    if (position->bucket)
        snprintf(text, nbytes, " (step %" PRId64 ", bucket %d)", position->step, position->bucket);
    else if (position->step)
        snprintf(text, nbytes, " (step %" PRId64 ")", position->step);
    else
        text[0] = '\0';
}

static void describe_call(char *text, size_t nbytes, const ddprt_call *call) {
    static const char *const reductions[] = {"sum", "mean", "product", "min", "max"};
    const char *op = reductions[call->op], *dtype = ddprt_dtype_name(call->sent_dtype);
    size_t count = call->sent_count;
    switch (call->kind) {
    case DDPRT_CALL_BARRIER: snprintf(text, nbytes, "barrier"); break;
    case DDPRT_CALL_ALLREDUCE: snprintf(text, nbytes, "allreduce (%s) of %zu %s", op, count, dtype); break;
    case DDPRT_CALL_REDUCE:
        snprintf(text, nbytes, "reduce (%s) of %zu %s to rank %d", op, count, dtype, call->root);
        break;
    case DDPRT_CALL_BROADCAST:
        snprintf(text, nbytes, "broadcast of %zu %s from rank %d", count, dtype, call->root);
        break;
    case DDPRT_CALL_ALLGATHER: snprintf(text, nbytes, "allgather of %zu %s", count, dtype); break;
    case DDPRT_CALL_REDUCE_SCATTER: snprintf(text, nbytes, "reduce_scatter (%s) of %zu %s", op, count, dtype); break;
    case DDPRT_CALL_ALLTOALL: snprintf(text, nbytes, "alltoall of %zu %s", count, dtype); break;
    case DDPRT_CALL_SPLIT: snprintf(text, nbytes, "the making of a group"); break;
    case DDPRT_CALL_LEAVE: snprintf(text, nbytes, "the end of the program"); break;
    case DDPRT_CALL_SENDRECV: {
        size_t used =
            call->to == DDPRT_NO_RANK ? 0 : snprintf(text, nbytes, "send of %zu %s to rank %d", count, dtype, call->to);
        if (call->from != DDPRT_NO_RANK)
            snprintf(text + used, nbytes - used, "%srecv of %zu %s from rank %d", used ? " and " : "",
                     call->received_count, ddprt_dtype_name(call->received_dtype), call->from);
    }
    }
}

void ddprt_label_describe(char text[DDPRT_TEXT_NBYTES], const ddprt_label *label) {
    char call[160], when[64];
    describe_call(call, sizeof call, &label->call);
    ddprt_position_describe(when, sizeof when, &label->position);
    const char *site = label->position.site;
    /* Users know a call that has a subject by that, and not by the collective that it comes down to. */
    snprintf(text, DDPRT_TEXT_NBYTES, "%s%s%s%s%s%s", *label->subject ? label->subject : call,
             label->device ? " on " : "", label->device ? label->device : "", *site ? " at " : "", site, when);
}

uint64_t ddprt_hash_in(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return hash ^ (hash >> 29);
}

static uint64_t signature_of(const ddprt_label *label) {
    const ddprt_call *call = &label->call;
    bool equal_counts = call->kind != DDPRT_CALL_ALLGATHER && call->kind != DDPRT_CALL_ALLTOALL;
    uint64_t fields[] = {call->kind,
                         call->op,
                         call->root,
                         call->sent_dtype,
                         equal_counts ? call->sent_count : 0,
                         label->details,
                         label->is_overhead,
                         label->position.step,
                         label->position.bucket,
                         label->device != NULL};
    uint64_t hash = 1;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        hash = ddprt_hash_in(hash, fields[i]);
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

static ddprt_status start_call(ddprt_work *work) {
    return work->call.kind == DDPRT_CALL_SPLIT ? split(work) : work->transport->start(&work->call);
}

ddprt_status ddprt_work_start(ddprt_work *work) {
    if (work->call.kind == DDPRT_CALL_SENDRECV || (!work->compared && !work->flag))
        return start_call(work);
    int32_t *flag = work->flag ? (int32_t *)work->flag->data : NULL;
    /* Under OR, a bit that is set in both the first two words is one that some ranks have and others lack. */
    uint64_t signature = signature_of(&work->label);
    uint64_t mine[3] = {signature, ~signature, flag && __atomic_load_n(flag, __ATOMIC_RELAXED)}, all[3];
    MPI_Request request;
    DDPRT_MPI(MPI_Iallreduce(mine, all, 3, MPI_UINT64_T, MPI_BOR, work->call.comm->mpi, &request));
    if (!work->compared) /* the flag then travels beside the data, and adds no wait */
        DDPRT_TRY(start_call(work));
    DDPRT_TRY(ddprt_mpi_wait(1, &request, MPI_STATUSES_IGNORE));
    if (work->compared && (all[0] & all[1]))
        ddprt_watchdog_end_job(DDPRT_TROUBLE_MISMATCH, "");
    if (flag && all[2])
        __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
    return work->compared ? start_call(work) : DDPRT_OK;
}
