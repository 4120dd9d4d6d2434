/* The transport of host memory over MPI. */
#pragma once

#include <mpi.h>

#include "call.h"
#include "comm/placement.h"
#include "error.h"

/* The context of a communicator. */
typedef struct {
    MPI_Comm comm;
    ddprt_placement *placement;
    /* The first large reduction sets these. */
    struct ddprt_shared *shared;
    int slots; /* ranks a host, if each of several hosts has that many in a row; otherwise 1 */
} ddprt_mpi_context;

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
/* Sends sent[r] to each rank r and receives received[r] from it, this rank included. */
ddprt_status ddprt_mpi_exchange(const ddprt_call *call, const ddprt_span *received, const ddprt_span *sent);
ddprt_status ddprt_mpi_reduce(const ddprt_call *call);
/* Checks a final part of the result for inf and NaN while it is in cache, which spares the step a pass over memory.
 * Each part may be given only once. */
void ddprt_call_note_result(const ddprt_call *call, const void *part, size_t count);

bool ddprt_shared_is_allowed(void);
/* Sets `done` to false, and does nothing, unless the ranks can share memory. A narrowed call's values travel
 * multiplied by `scale`. */
ddprt_status ddprt_shared_allreduce(bool *done, const ddprt_call *call, float scale);
