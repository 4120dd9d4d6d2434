/* The all-reduce of ranks on one host, through a small shared window. A tensor goes by in rounds that stay in cache, so
 * each value is read from memory once and written once. The sums are those of mpi_reduce.c, bit for bit. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"
#include "comm/queue.h"
#include "cpu/cpu.h"

enum { ROUND_NBYTES = 1 << 20, LEAST_SLICE_NBYTES = 1 << 13, LINE = 128 };

/* A rank's part of the window. Slice r holds its values for rank r to combine; its own slice holds its result. */
typedef struct {
    _Alignas(LINE) atomic_ulong phases_done;
    _Alignas(LINE) char slices[];
} outbox;

struct ddprt_shared {
    bool usable;
    size_t slice_nbytes;
    unsigned long phase;
    const void **sources;
    outbox *outboxes[];
};

/* A user who has taken Open MPI off shared memory, as to measure over a slow link, means that for ddprt too. */
bool ddprt_shared_is_allowed(void) {
    const char *setting = getenv("DDPRT_SHARED_MEMORY"), *btl = getenv("OMPI_MCA_btl");
    if (setting && *setting)
        return strcmp(setting, "0") != 0;
    if (!btl || !*btl)
        return true;
    bool named = false;
    for (const char *name = btl + (*btl == '^'); *name; name += strspn(name, ",")) {
        size_t length = strcspn(name, ",");
        named =
            named || (length == 5 && strncmp(name, "vader", 5) == 0) || (length == 2 && strncmp(name, "sm", 2) == 0);
        name += length;
    }
    return named != (*btl == '^');
}

static ddprt_status map_window(struct ddprt_shared *shared, const ddprt_comm *comm) {
    MPI_Win window; /* lives as long as the process */
    MPI_Aint nbytes = (MPI_Aint)(LINE + sizeof(outbox) + shared->slice_nbytes * comm->size);
    char *base;
    int unit,
        mapped = MPI_Win_allocate_shared(nbytes, 1, MPI_INFO_NULL, comm->mpi, (void *)&base, &window) == MPI_SUCCESS;
    for (int rank = 0; mapped && rank < comm->size; rank++) {
        DDPRT_MPI(MPI_Win_shared_query(window, rank, &nbytes, &unit, (void *)&base));
        shared->outboxes[rank] = (outbox *)(base + (LINE - (uintptr_t)base % LINE) % LINE);
        if (rank == comm->rank)
            shared->outboxes[rank]->phases_done = 0;
    }
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_LAND, comm->mpi));
    shared->usable = mapped;
    return DDPRT_OK;
}

static ddprt_status set_up(ddprt_comm *comm) {
    struct ddprt_shared *shared = calloc(1, sizeof *shared + sizeof(void *) * 2 * comm->size);
    if (!shared)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    comm->shared = shared;
    shared->sources = (const void **)(shared->outboxes + comm->size);
    size_t slices = ROUND_NBYTES / LEAST_SLICE_NBYTES / comm->size;
    shared->slice_nbytes = LEAST_SLICE_NBYTES * (slices ? slices : 1);
    MPI_Comm host;
    int on_host;
    DDPRT_MPI(MPI_Comm_split_type(comm->mpi, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    DDPRT_MPI(MPI_Comm_size(host, &on_host));
    DDPRT_MPI(MPI_Comm_free(&host));
    int possible = on_host == comm->size && ddprt_shared_is_allowed();
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &possible, 1, MPI_INT, MPI_LAND, comm->mpi));
    return possible ? map_window(shared, comm) : DDPRT_OK;
}

static void end_phase(const ddprt_comm *comm) {
    struct ddprt_shared *shared = comm->shared;
    atomic_store_explicit(&shared->outboxes[comm->rank]->phases_done, ++shared->phase, memory_order_release);
    double since = 0;
    for (int rank = 0; rank < comm->size; rank++)
        while (atomic_load_explicit(&shared->outboxes[rank]->phases_done, memory_order_acquire) < shared->phase)
            ddprt_queue_pause(&since);
}

static ddprt_span slice_of(ddprt_span round, size_t slice_nbytes, int rank) {
    size_t begin = ddprt_least(rank * slice_nbytes, round.nbytes);
    return (ddprt_span){round.data + begin, ddprt_least(slice_nbytes, round.nbytes - begin)};
}

/* No slice is written while another rank may read it: each was last read before the phase that has just ended. */
static void reduce_round(const ddprt_call *call, ddprt_span round) {
    const ddprt_comm *comm = call->comm;
    struct ddprt_shared *shared = comm->shared;
    size_t stride = shared->slice_nbytes;
    char *outgoing = shared->outboxes[comm->rank]->slices;
    ddprt_span mine = slice_of(round, stride, comm->rank);
    for (int rank = 0; rank < comm->size; rank++) {
        ddprt_span slice = slice_of(round, stride, rank);
        shared->sources[rank] = rank == comm->rank ? mine.data : shared->outboxes[rank]->slices + comm->rank * stride;
        if (rank != comm->rank)
            memcpy(outgoing + rank * stride, slice.data, slice.nbytes);
    }
    end_phase(comm);
    ddprt_cpu.combine(mine.data, shared->sources, comm->size, call->sent_dtype, call->op,
                      mine.nbytes / ddprt_dtype_nbytes(call->sent_dtype));
    memcpy(outgoing + comm->rank * stride, mine.data, mine.nbytes);
    end_phase(comm);
    for (int rank = 0; rank < comm->size; rank++) {
        ddprt_span slice = slice_of(round, stride, rank);
        if (rank != comm->rank)
            memcpy(slice.data, shared->outboxes[rank]->slices + rank * stride, slice.nbytes);
    }
}

ddprt_status ddprt_shared_allreduce(bool *done, const ddprt_call *call) {
    if (!call->comm->shared)
        DDPRT_TRY(set_up(call->comm));
    *done = call->comm->shared->usable;
    size_t nbytes = call->sent_count * ddprt_dtype_nbytes(call->sent_dtype);
    size_t per_round = call->comm->shared->slice_nbytes * call->comm->size;
    for (size_t offset = 0; *done && offset < nbytes; offset += per_round) {
        reduce_round(call, (ddprt_span){(char *)call->received + offset, ddprt_least(per_round, nbytes - offset)});
        ddprt_queue_note_progress();
    }
    return DDPRT_OK;
}
