/* Reductions over MPI messages. Each rank gets one slice from all the others and combines it in rank order. MPI's own
 * reductions have no 16-bit floats, promise no order, and when they do not block are several times slower. */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "mpi/job.h"
#include "mpi/transport.h"

enum {
    ROUND_NBYTES = 2 << 20, /* what a rank takes in at a time, so that it is combined while in cache */
    LEAST_SLICE_NBYTES = 1 << 14,
    SMALL_NBYTES = 1 << 15 /* up to this much in all, every rank takes everything: one round trip in place of two */
};

typedef struct {
    const ddprt_call *call;
    size_t element_nbytes, slice_nbytes;
    int slots;   /* ranks on each host; each receives a part of the result for all of them */
    char *inbox; /* a slice for each rank */
    ddprt_span *slices, *received, *sent;
    const void **sources;
} reduction;

static ddprt_status learn_slots(ddprt_mpi_context *mpi, int size) {
    mpi->slots = 1;
    MPI_Group group, world;
    DDPRT_MPI(MPI_Comm_group(mpi->comm, &group));
    DDPRT_MPI(MPI_Comm_group(MPI_COMM_WORLD, &world));
    int slots = 0, previous = 0; /* the first host's rank count; the last rank's world rank */
    bool is_even = true;
    for (int rank = 0, in_world; rank < size; rank++, previous = in_world) {
        DDPRT_MPI(MPI_Group_translate_ranks(group, 1, &rank, world, &in_world));
        bool starts_host = rank > 0 && !ddprt_hosts_is_shared(previous, in_world);
        if (starts_host && !slots)
            slots = rank;
        is_even = is_even && (!slots || starts_host == (rank % slots == 0));
    }
    if (slots && is_even && size % slots == 0)
        mpi->slots = slots;
    DDPRT_MPI(MPI_Group_free(&group));
    DDPRT_MPI(MPI_Group_free(&world));
    return DDPRT_OK;
}

/* Brings slice r of every rank to rank r, which combines them into `result`. */
static ddprt_status combine_slices(const reduction *of, char *result) {
    const ddprt_group *group = &of->call->group;
    ddprt_span mine = of->slices[group->rank];
    for (int rank = 0; rank < group->size; rank++) {
        of->received[rank] =
            rank == group->rank ? mine : (ddprt_span){of->inbox + rank * of->slice_nbytes, mine.nbytes};
        of->sources[rank] = of->received[rank].data;
    }
    DDPRT_TRY(ddprt_mpi_exchange(of->call, of->received, of->slices));
    ddprt_cpu.combine(result, of->sources, group->size, of->call->dtype, of->call->op,
                      mine.nbytes / of->element_nbytes);
    return DDPRT_OK;
}

/* Gives the combined slice to the root of a reduce, or to the rank in the same slot of every host. */
static ddprt_status hand_out(const reduction *of, char *result) {
    const ddprt_call *call = of->call;
    bool to_all = call->kind == DDPRT_CALL_ALLREDUCE;
    int me = call->group.rank;
    for (int rank = 0; rank < call->group.size; rank++) {
        bool is_peer = rank % of->slots == me % of->slots;
        of->sent[rank] = (ddprt_span){result, (to_all ? is_peer : rank == call->root) ? of->slices[me].nbytes : 0};
        of->received[rank] = (to_all ? is_peer : me == call->root) ? of->slices[rank] : (ddprt_span){NULL, 0};
    }
    return ddprt_mpi_exchange(call, of->received, of->sent);
}

/* The slices of the ranks in one slot of every host, which lie end to end. */
static ddprt_span slices_of_slot(const reduction *of, int slot) {
    ddprt_span first = of->slices[slot], last = of->slices[of->call->group.size - of->slots + slot];
    return (ddprt_span){first.data, last.data + last.nbytes - first.data};
}

/* The ranks of a host exchange their parts of the result, so it crosses the network once for each host. */
static ddprt_status share_on_host(const reduction *of) {
    const ddprt_group *group = &of->call->group;
    for (int rank = 0; rank < group->size; rank++) {
        bool is_near = rank / of->slots == group->rank / of->slots;
        of->sent[rank] = is_near ? slices_of_slot(of, group->rank % of->slots) : (ddprt_span){NULL, 0};
        of->received[rank] = is_near ? slices_of_slot(of, rank % of->slots) : (ddprt_span){NULL, 0};
    }
    return ddprt_mpi_exchange(of->call, of->received, of->sent);
}

static ddprt_status reduce_small(const reduction *of) {
    for (int rank = 0; rank < of->call->group.size; rank++)
        of->slices[rank] = (ddprt_span){of->call->received, of->slice_nbytes};
    return combine_slices(of, of->call->received);
}

static ddprt_status reduce_in_rounds(const reduction *of) {
    const ddprt_call *call = of->call;
    size_t size = call->group.size, per_round = of->slice_nbytes / of->element_nbytes * size;
    for (size_t first = 0; first < call->sent_count; first += per_round) {
        size_t count = ddprt_least(per_round, call->sent_count - first);
        for (size_t rank = 0; rank < size; rank++) {
            size_t index = rank % of->slots * (size / of->slots) + rank / of->slots;
            size_t begin = count * index / size, end = count * (index + 1) / size;
            of->slices[rank] = (ddprt_span){(char *)call->received + (first + begin) * of->element_nbytes,
                                            (end - begin) * of->element_nbytes};
        }
        /* A reduce leaves the other ranks' tensors as they were. */
        char *result = call->kind == DDPRT_CALL_ALLREDUCE ? of->slices[call->group.rank].data
                                                          : of->inbox + call->group.rank * of->slice_nbytes;
        DDPRT_TRY(combine_slices(of, result));
        DDPRT_TRY(hand_out(of, result));
        if (of->slots > 1)
            DDPRT_TRY(share_on_host(of));
        ddprt_call_note_result(call, (char *)call->received + first * of->element_nbytes, count);
    }
    return DDPRT_OK;
}

static ddprt_status reduce_scatter(const reduction *of) {
    const ddprt_call *call = of->call;
    size_t most = of->slice_nbytes, own_nbytes = ddprt_call_received_nbytes(call);
    for (size_t offset = 0; ddprt_call_slice_shares(of->slices, call, offset, most); offset += most)
        DDPRT_TRY(combine_slices(of, (char *)call->received + ddprt_least(offset, own_nbytes)));
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_reduce(const ddprt_call *call) {
    size_t size = call->group.size;
    reduction of = {.call = call, .element_nbytes = ddprt_dtype_nbytes(call->dtype), .slots = 1};
    size_t nbytes = call->sent_count * of.element_nbytes;
    bool small = call->kind == DDPRT_CALL_ALLREDUCE && nbytes * size <= SMALL_NBYTES;
    if (call->kind == DDPRT_CALL_ALLREDUCE && !small) {
        bool done;
        DDPRT_TRY(ddprt_shared_allreduce(&done, call, 1));
        if (done)
            return DDPRT_OK;
        ddprt_mpi_context *mpi = ddprt_mpi_of(call);
        if (!mpi->slots)
            DDPRT_TRY(learn_slots(mpi, call->group.size));
        of.slots = mpi->slots;
    }
    of.slice_nbytes = small ? nbytes : LEAST_SLICE_NBYTES * (ROUND_NBYTES / LEAST_SLICE_NBYTES / size + 1);
    size_t lists_nbytes = size * (3 * sizeof(ddprt_span) + sizeof(void *));
    static ddprt_span kept;
    char *space = ddprt_span_reserve(&kept, lists_nbytes + size * of.slice_nbytes);
    DDPRT_TRY(ddprt_expect_memory(space));
    of.slices = (ddprt_span *)space;
    of.received = of.slices + size;
    of.sent = of.received + size;
    of.sources = (const void **)(of.sent + size);
    of.inbox = space + lists_nbytes;
    return small                                     ? reduce_small(&of)
           : call->kind == DDPRT_CALL_REDUCE_SCATTER ? reduce_scatter(&of)
                                                     : reduce_in_rounds(&of);
}
