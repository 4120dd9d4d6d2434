/* The transport of host memory over MPI. */
#pragma once

#include <mpi.h>

#include "comm/network.h"

/* The context of a communicator. */
typedef struct {
    MPI_Comm comm;
    ddprt_placement *placement;
    /* Those of its ranks that are on this host; and the same-numbered one of every host, if each has one. On one host,
     * both are `comm`. */
    MPI_Comm host, across;
    bool is_near;                /* its messages all go through shared memory */
    struct ddprt_shared *shared; /* the host's window, which the first large reduction sets up */
} ddprt_mpi_context;

enum { DDPRT_COLLECTIVE_TAG, DDPRT_FIRST_MESSAGE_TAG };

/* The bytes of a span from `offset` on, up to `most`. MPI's counts are ints. */
static inline int ddprt_mpi_piece_of(ddprt_span span, size_t offset, size_t most) {
    return span.nbytes > offset ? (int)ddprt_least(most, span.nbytes - offset) : 0;
}

static inline ddprt_mpi_context *ddprt_mpi_of(const ddprt_call *call) {
    return call->group.context;
}

ddprt_status ddprt_mpi_failure(int code, const char *call);
#define DDPRT_MPI(call)                                                                                                \
    do {                                                                                                               \
        int code = (call);                                                                                             \
        if (code != MPI_SUCCESS)                                                                                       \
            return ddprt_mpi_failure(code, #call);                                                                     \
    } while (0)

/* Fills in a context from its `comm`. A collective. */
ddprt_status ddprt_mpi_place(ddprt_mpi_context *context);

/* The entries of the table. */
ddprt_status ddprt_mpi_start(ddprt_call *call);
ddprt_status ddprt_mpi_poll(bool *done, ddprt_call *call);
ddprt_status ddprt_shared_allreduce_narrowed(bool *done, const ddprt_call *call, float scale);

/* Unlike MPI_Waitall, it leaves the core to backward. `statuses` may be MPI_STATUSES_IGNORE. */
ddprt_status ddprt_mpi_wait(const ddprt_call *call, int count, MPI_Request *requests, MPI_Status *statuses);
/* ddprt_network_run, over MPI. */
ddprt_status ddprt_mpi_run(const ddprt_call *call);

/* Whether this rank's settings allow shared memory. */
bool ddprt_shared_is_allowed(void);
/* Sets `done` to false, and does nothing, unless all ranks can share memory. A narrowed call's values travel
 * multiplied by `scale`. */
ddprt_status ddprt_shared_allreduce(bool *done, const ddprt_call *call, float scale);
/* The ddprt_network's entries for one of several hosts. */
ddprt_status ddprt_shared_combine(bool *done, const ddprt_call *call, ddprt_pieces pieces, double divisor);
ddprt_status ddprt_shared_share(bool *done, const ddprt_call *call, ddprt_pieces pieces);
