/* Reductions among the ranks of one host, through a small shared window. A tensor goes by in rounds that stay in cache,
 * so each value is read from memory once and written once. The sums are those of comm/reduce.c, bit for bit. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "mpi/transport.h"

enum { ROUND_NBYTES = 1 << 20, LEAST_SLICE_NBYTES = 1 << 13, BLOCK_COUNT = 2048, LINE = 128, MOST_WINDOWS = 16 };
enum { LEAST_NARROWED_COUNT = 1 << 13 }; /* fewer values go faster as messages */

/* A rank's part of the window. Slice r holds its values for rank r to combine; its own slice holds its result. */
typedef struct {
    _Alignas(LINE) atomic_ulong phases_done;
    _Alignas(LINE) char slices[];
} outbox;

struct ddprt_shared {
    bool usable;
    int rank, size; /* among the communicator's ranks on this host */
    size_t slice_nbytes;
    unsigned long phase;
    const void **sources;
    outbox *outboxes[];
};

/* If the user has turned off Open MPI's shared memory, for instance to measure over TCP, ours is turned off too. */
bool ddprt_shared_is_allowed(void) {
    const char *setting = getenv("DDPRT_SHARED_MEMORY"), *btl = getenv("OMPI_MCA_btl");
    if (setting && *setting)
        return strcmp(setting, "0") != 0;
    if (!btl || !*btl)
        return true;
    char names[256];
    snprintf(names, sizeof names, ",%s,", btl + (*btl == '^'));
    return (strstr(names, ",vader,") || strstr(names, ",sm,")) != (*btl == '^');
}

static int window_count; /* a window lives as long as the process */

/* Where /dev/shm is short, Open MPI fails on one rank and leaves the others waiting. The margin is for other groups. */
static bool has_room_for_window(const struct ddprt_shared *shared, size_t ranks) {
    const char *folder = getenv("OMPI_MCA_osc_sm_backing_directory");
    struct statvfs space;
    return window_count < MOST_WINDOWS && statvfs(folder ? folder : "/dev/shm", &space) == 0 &&
           space.f_bavail * space.f_frsize > 2 * ranks * ranks * shared->slice_nbytes + (size_t)16 * ROUND_NBYTES;
}

static ddprt_status map_window(struct ddprt_shared *shared, const ddprt_call *call) {
    MPI_Comm comm = ddprt_mpi_of(call)->host;
    MPI_Win window;
    window_count++;
    MPI_Aint nbytes = (MPI_Aint)(LINE + sizeof(outbox) + shared->slice_nbytes * shared->size);
    char *base;
    int unit, mapped = MPI_Win_allocate_shared(nbytes, 1, MPI_INFO_NULL, comm, (void *)&base, &window) == MPI_SUCCESS;
    if (mapped) /* a window does not inherit its communicator's error handler */
        DDPRT_MPI(MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN));
    for (int rank = 0; mapped && rank < shared->size; rank++) {
        DDPRT_MPI(MPI_Win_shared_query(window, rank, &nbytes, &unit, (void *)&base));
        shared->outboxes[rank] = (outbox *)(base + (LINE - (uintptr_t)base % LINE) % LINE);
        if (rank == shared->rank)
            shared->outboxes[rank]->phases_done = 0;
    }
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_LAND, comm));
    shared->usable = mapped;
    return DDPRT_OK;
}

static ddprt_status set_up(const ddprt_call *call) {
    MPI_Comm comm = ddprt_mpi_of(call)->host;
    int size;
    DDPRT_MPI(MPI_Comm_size(comm, &size));
    struct ddprt_shared *shared = calloc(1, sizeof *shared + sizeof(void *) * 2 * size);
    DDPRT_TRY(ddprt_expect_memory(shared));
    ddprt_mpi_of(call)->shared = shared;
    shared->size = size;
    DDPRT_MPI(MPI_Comm_rank(comm, &shared->rank));
    shared->sources = (const void **)(shared->outboxes + size);
    size_t slices = ROUND_NBYTES / LEAST_SLICE_NBYTES / size;
    shared->slice_nbytes = LEAST_SLICE_NBYTES * (slices ? slices : 1);
    MPI_Request all_here; /* the calls below block, so first wait in a way that keeps receives going */
    DDPRT_MPI(MPI_Ibarrier(comm, &all_here));
    DDPRT_TRY(ddprt_mpi_wait(call, 1, &all_here, MPI_STATUSES_IGNORE));
    MPI_Comm host;
    int on_host;
    DDPRT_MPI(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    DDPRT_MPI(MPI_Comm_size(host, &on_host));
    DDPRT_MPI(MPI_Comm_free(&host));
    int possible = on_host == size && ddprt_shared_is_allowed() && has_room_for_window(shared, size);
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &possible, 1, MPI_INT, MPI_LAND, comm));
    return possible ? map_window(shared, call) : DDPRT_OK;
}

static ddprt_status find_window(bool *is_usable, const ddprt_call *call) {
    const ddprt_mpi_context *mpi = ddprt_mpi_of(call);
    if (!mpi->shared)
        DDPRT_TRY(set_up(call));
    *is_usable = mpi->shared && mpi->shared->usable;
    return DDPRT_OK;
}

static ddprt_status end_phase(const ddprt_call *call) {
    const ddprt_mpi_context *mpi = ddprt_mpi_of(call);
    struct ddprt_shared *shared = mpi->shared;
    atomic_store_explicit(&shared->outboxes[shared->rank]->phases_done, ++shared->phase, memory_order_release);
    double since = 0;
    for (int rank = 0; rank < shared->size; rank++)
        while (atomic_load_explicit(&shared->outboxes[rank]->phases_done, memory_order_acquire) < shared->phase) {
            if (mpi->placement->host_count > 1) /* earlier rounds cross between hosts only inside MPI's calls */
                DDPRT_MPI(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, mpi->host, &(int){0}, MPI_STATUS_IGNORE));
            DDPRT_TRY(ddprt_transport_pause(call, &since));
        }
    return DDPRT_OK;
}

/* ---- All ranks on one host ---- */

/* The next values of the tensor, cut into a slice for each rank. */
typedef struct {
    const ddprt_call *call;
    char *data;
    size_t count, slice_count;
    bool is_narrowed;
    float scale;
    size_t own_nbytes, wire_nbytes; /* of one value */
} reduction_round;

static size_t count_in_slice(const reduction_round *round, int rank) {
    return ddprt_least(round->slice_count, round->count - ddprt_least(rank * round->slice_count, round->count));
}

static char *own_slice(const reduction_round *round, int rank) {
    return round->data + ddprt_least(rank * round->slice_count, round->count) * round->own_nbytes;
}

static char *shared_slice(const reduction_round *round, int writer, int rank) {
    const struct ddprt_shared *shared = ddprt_mpi_of(round->call)->shared;
    return shared->outboxes[writer]->slices + rank * shared->slice_nbytes;
}

static void put(char *shared, const char *own, size_t count, const reduction_round *round) {
    if (round->is_narrowed)
        ddprt_cpu.to_halves((uint16_t *)shared, round->call->wire, (const float *)own, round->scale, count);
    else
        memcpy(shared, own, count * round->own_nbytes);
}

static void take(char *own, const char *shared, size_t count, const reduction_round *round) {
    if (round->is_narrowed)
        ddprt_cpu.from_halves((float *)own, (const uint16_t *)shared, round->call->wire, 1 / round->scale, count);
    else
        memcpy(own, shared, count * round->own_nbytes);
    ddprt_call_note_result(round->call, own, count);
}

/* It works in blocks, so that a value stays in the nearest cache through its conversions. */
static void combine_own_slice(const reduction_round *round) {
    const ddprt_call *call = round->call;
    const ddprt_group *group = &call->group;
    const void **sources = ddprt_mpi_of(call)->shared->sources;
    size_t slice_count = count_in_slice(round, group->rank);
    for (size_t first = 0; first < slice_count; first += BLOCK_COUNT) {
        size_t count = ddprt_least(BLOCK_COUNT, slice_count - first);
        char *own = own_slice(round, group->rank) + first * round->own_nbytes;
        char *result = shared_slice(round, group->rank, group->rank) + first * round->wire_nbytes;
        for (int rank = 0; rank < group->size; rank++)
            sources[rank] = shared_slice(round, rank, group->rank) + first * round->wire_nbytes;
        if (round->is_narrowed)
            put(result, own, count, round);
        else
            sources[group->rank] = own;
        ddprt_cpu.combine(result, sources, group->size, round->is_narrowed ? call->wire : call->dtype, call->op, count);
        take(own, result, count, round);
    }
}

static void take_slice(const reduction_round *round, int rank) {
    size_t slice_count = count_in_slice(round, rank);
    for (size_t first = 0; first < slice_count; first += BLOCK_COUNT)
        take(own_slice(round, rank) + first * round->own_nbytes,
             shared_slice(round, rank, rank) + first * round->wire_nbytes,
             ddprt_least(BLOCK_COUNT, slice_count - first), round);
}

/* No slice is written while another rank may read it: each was last read before the phase that has just ended. */
static ddprt_status reduce_round(const reduction_round *round) {
    const ddprt_group *group = &round->call->group;
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank)
            put(shared_slice(round, group->rank, rank), own_slice(round, rank), count_in_slice(round, rank), round);
    DDPRT_TRY(end_phase(round->call));
    combine_own_slice(round);
    DDPRT_TRY(end_phase(round->call));
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank)
            take_slice(round, rank);
    return DDPRT_OK;
}

ddprt_status ddprt_shared_allreduce(bool *done, const ddprt_call *call, float scale) {
    const ddprt_group *group = &call->group;
    ddprt_mpi_context *mpi = ddprt_mpi_of(call);
    *done = false;
    if (mpi->placement->host_count > 1)
        return DDPRT_OK;
    DDPRT_TRY(find_window(done, call));
    reduction_round round = {.call = call, .is_narrowed = call->wire != DDPRT_F32, .scale = scale};
    round.own_nbytes = ddprt_dtype_nbytes(call->dtype);
    round.wire_nbytes = round.is_narrowed ? sizeof(uint16_t) : round.own_nbytes;
    size_t per_round = mpi->shared->slice_nbytes / round.wire_nbytes * group->size;
    for (size_t first = 0; *done && first < call->sent_count; first += per_round) {
        round.data = (char *)call->received + first * round.own_nbytes;
        round.count = ddprt_least(per_round, call->sent_count - first);
        round.slice_count = ((round.count - 1) / group->size / LINE + 1) * LINE;
        DDPRT_TRY(reduce_round(&round));
        ddprt_transport_note_progress(call);
    }
    return DDPRT_OK;
}

ddprt_status ddprt_shared_allreduce_narrowed(bool *done, const ddprt_call *call, float scale) {
    return call->sent_count >= LEAST_NARROWED_COUNT ? ddprt_shared_allreduce(done, call, scale) : DDPRT_OK;
}

/* ---- One host of several ----
 * The phases use the two halves of each outbox in turn. What is written before a phase ends is read before the next one
 * ends, and only then written again. */

static size_t half_nbytes(const struct ddprt_shared *shared) {
    return shared->slice_nbytes * shared->size / 2;
}

static char *half_of(const struct ddprt_shared *shared, int rank, unsigned long phase) {
    return shared->outboxes[rank]->slices + phase % 2 * half_nbytes(shared);
}

static bool goes_past(ddprt_pieces pieces, size_t offset) {
    for (int owner = 0; owner < pieces.count; owner++)
        if (pieces.spans[owner].nbytes > offset)
            return true;
    return false;
}

ddprt_status ddprt_shared_combine(bool *done, const ddprt_call *call, ddprt_pieces pieces, double divisor) {
    DDPRT_TRY(find_window(done, call));
    const struct ddprt_shared *shared = ddprt_mpi_of(call)->shared;
    size_t most = half_nbytes(shared) / pieces.count / LINE * LINE;
    int me = shared->rank;
    for (size_t offset = 0; *done && goes_past(pieces, offset); offset += most) {
        for (int owner = 0; owner < pieces.count; owner++)
            if (owner != me && pieces.spans[owner].nbytes > offset)
                memcpy(half_of(shared, me, shared->phase + 1) + owner * most, pieces.spans[owner].data + offset,
                       ddprt_mpi_piece_of(pieces.spans[owner], offset, most));
        DDPRT_TRY(end_phase(call));
        if (me >= pieces.count || pieces.spans[me].nbytes <= offset)
            continue;
        char *own = pieces.spans[me].data + offset;
        for (int rank = 0; rank < shared->size; rank++)
            shared->sources[rank] = rank == me ? own : half_of(shared, rank, shared->phase) + me * most;
        ddprt_call_combine(call, own, shared->sources, shared->size, divisor,
                           ddprt_mpi_piece_of(pieces.spans[me], offset, most));
    }
    return DDPRT_OK;
}

ddprt_status ddprt_shared_share(bool *done, const ddprt_call *call, ddprt_pieces pieces) {
    DDPRT_TRY(find_window(done, call));
    const struct ddprt_shared *shared = ddprt_mpi_of(call)->shared;
    size_t most = half_nbytes(shared);
    int me = shared->rank;
    for (size_t offset = 0; *done && goes_past(pieces, offset); offset += most) {
        if (me < pieces.count && pieces.spans[me].nbytes > offset)
            memcpy(half_of(shared, me, shared->phase + 1), pieces.spans[me].data + offset,
                   ddprt_mpi_piece_of(pieces.spans[me], offset, most));
        DDPRT_TRY(end_phase(call));
        for (int owner = 0; owner < pieces.count; owner++)
            if (owner != me && pieces.spans[owner].nbytes > offset)
                memcpy(pieces.spans[owner].data + offset, half_of(shared, owner, shared->phase),
                       ddprt_mpi_piece_of(pieces.spans[owner], offset, most));
    }
    return DDPRT_OK;
}
