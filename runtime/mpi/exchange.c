/* The ddprt_network over MPI. Between hosts an exchange is MPI_Ialltoallv or MPI_Iallgatherv.
 *
 * MPI does not add for us. It has no 16-bit floats, and its standard only advises that all ranks get the same bits. And
 * Open MPI's MPI_Iallreduce, on under 4 ranks or in place, is a tree, whose root sends the whole tensor several times.
 */
#include <limits.h>
#include <string.h>

#include "mpi/transport.h"

/* Over TCP, Open MPI holds back a message of 64 KiB or more until the receiver answers. That answer queues behind the
 * receiver's own data, and the link stands idle. */
enum { EAGER_NBYTES = 63 << 10 };

/* Small enough that the watchdog sees progress on a slow link. */
enum { BROADCAST_NBYTES = 8 << 20 };

/* An exchange that is under way. MPI reads a collective's lists until it ends. */
typedef struct {
    ddprt_span space;
    MPI_Request *requests;
    MPI_Status *statuses;
    int *numbers; /* the collectives' lists, or the bytes that each receive expects */
    int count, receives;
} pending_exchange;

static pending_exchange slots[DDPRT_EXCHANGE_SLOTS];

static ddprt_status make_room(pending_exchange *pending, size_t requests, size_t numbers) {
    size_t nbytes = requests * (sizeof(MPI_Status) + sizeof(MPI_Request)) + numbers * sizeof(int);
    pending->statuses = ddprt_span_reserve(&pending->space, nbytes);
    DDPRT_TRY(ddprt_expect_memory(pending->statuses));
    pending->requests = (MPI_Request *)(pending->statuses + requests);
    pending->numbers = (int *)(pending->requests + requests);
    pending->count = pending->receives = 0;
    return DDPRT_OK;
}

static ddprt_status start_messages(pending_exchange *pending, MPI_Comm comm, const ddprt_exchange *of, size_t most) {
    const ddprt_team *team = of->team;
    size_t messages = 0;
    for (int i = 0; i < team->size; i++)
        messages += (of->received[i].nbytes + most - 1) / most + (of->sent[i].nbytes + most - 1) / most;
    DDPRT_TRY(make_room(pending, messages, messages));
    for (int hop = 1; hop < team->size; hop++) {
        int peer = (team->index + team->size - hop) % team->size;
        ddprt_span span = of->received[peer];
        for (size_t at = 0; at < span.nbytes; at += most) {
            int nbytes = pending->numbers[pending->receives++] = ddprt_mpi_piece_of(span, at, most);
            DDPRT_MPI(MPI_Irecv(span.data + at, nbytes, MPI_BYTE, team->ranks[peer], DDPRT_COLLECTIVE_TAG, comm,
                                &pending->requests[pending->count++]));
        }
    }
    for (int hop = 1; hop < team->size; hop++) {
        int peer = (team->index + hop) % team->size;
        ddprt_span span = of->sent[peer];
        for (size_t at = 0; at < span.nbytes; at += most)
            DDPRT_MPI(MPI_Isend(span.data + at, ddprt_mpi_piece_of(span, at, most), MPI_BYTE, team->ranks[peer],
                                DDPRT_COLLECTIVE_TAG, comm, &pending->requests[pending->count++]));
    }
    return DDPRT_OK;
}

/* Fills in MPI's counts, and then its displacements, for the piece at `offset` of each span but that of `left_out`.
 * Returns the address that they count from, or `unused` if all are empty. */
static char *describe(int *counts, const ddprt_span *spans, int size, int left_out, size_t offset, char *unused) {
    char *base = NULL;
    for (int i = 0; i < size; i++) {
        counts[i] = i == left_out ? 0 : ddprt_mpi_piece_of(spans[i], offset, EAGER_NBYTES);
        if (counts[i] && !base) /* the spans are in the order of their addresses */
            base = spans[i].data + offset;
    }
    for (int i = 0; i < size; i++)
        counts[size + i] = counts[i] ? (int)(spans[i].data + offset - base) : 0;
    return base ? base : unused;
}

static ddprt_status start_collectives(pending_exchange *pending, MPI_Comm comm, const ddprt_exchange *of) {
    static char unused[2]; /* MPI would take one address on both sides to mean "in place" */
    size_t size = of->team->size, pieces = (of->longest + EAGER_NBYTES - 1) / EAGER_NBYTES;
    int members = of->team->size, me = of->team->index;
    DDPRT_TRY(make_room(pending, pieces, pieces * 4 * size));
    for (size_t piece = 0; piece < pieces; piece++) {
        int *in = pending->numbers + piece * 4 * size, *out = in + 2 * size;
        MPI_Request *request = &pending->requests[pending->count++];
        size_t offset = piece * EAGER_NBYTES;
        if (of->pattern == DDPRT_ALL_GATHER) {
            char *all = describe(in, of->received, members, -1, offset, unused);
            DDPRT_MPI(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, all, in, in + size, MPI_BYTE, comm, request));
            continue;
        }
        char *received = describe(in, of->received, members, me, offset, unused);
        char *sent = describe(out, of->sent, members, me, offset, unused + 1);
        DDPRT_MPI(MPI_Ialltoallv(sent, out, out + size, MPI_BYTE, received, in, in + size, MPI_BYTE, comm, request));
    }
    return DDPRT_OK;
}

static ddprt_status start(const ddprt_call *call, int slot, const ddprt_exchange *of) {
    const ddprt_mpi_context *mpi = ddprt_mpi_of(call);
    /* MPI's displacements are ints. The longer of a call's two tensors has one length on all ranks. */
    bool fits = ddprt_call_sent_nbytes(call) <= INT_MAX && ddprt_call_received_nbytes(call) <= INT_MAX;
    if (of->team->is_across && of->pattern != DDPRT_PAIRWISE && mpi->placement->host_count > 1 && fits)
        return start_collectives(&slots[slot], mpi->across, of);
    return start_messages(&slots[slot], mpi->comm, of, mpi->is_near ? INT_MAX : EAGER_NBYTES);
}

static ddprt_status wait_for(const ddprt_call *call, int slot) {
    const pending_exchange *pending = &slots[slot];
    DDPRT_TRY(ddprt_mpi_wait(call, pending->count, pending->requests, pending->statuses));
    for (int i = 0, nbytes; i < pending->receives; i++) {
        DDPRT_MPI(MPI_Get_count(&pending->statuses[i], MPI_BYTE, &nbytes));
        if (nbytes != pending->numbers[i])
            return ddprt_fail(DDPRT_ECOMM, "rank %d sent less than this rank expected",
                              pending->statuses[i].MPI_SOURCE);
    }
    return DDPRT_OK;
}

static ddprt_status broadcast(const ddprt_call *call, ddprt_span all, int root) {
    for (size_t offset = 0; offset < all.nbytes; offset += BROADCAST_NBYTES) {
        MPI_Request request;
        DDPRT_MPI(MPI_Ibcast(all.data + offset, ddprt_mpi_piece_of(all, offset, BROADCAST_NBYTES), MPI_BYTE, root,
                             ddprt_mpi_of(call)->across, &request));
        DDPRT_TRY(ddprt_mpi_wait(call, 1, &request, MPI_STATUSES_IGNORE));
    }
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_run(const ddprt_call *call) {
    ddprt_network network = {.start = start,
                             .wait = wait_for,
                             .broadcast = broadcast,
                             .combine_on_host = ddprt_shared_combine,
                             .share_on_host = ddprt_shared_share};
    /* Through shared memory a round stays in cache. Over a network, several shorter ones are under way. */
    bool is_near = ddprt_mpi_of(call)->is_near;
    network.round_nbytes = is_near ? 2 << 20 : 1 << 20;
    network.lag = is_near ? 0 : DDPRT_MOST_LAG;
    return ddprt_network_run(&network, call);
}
