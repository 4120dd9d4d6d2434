/* For the bindings: what the public headers leave out about collectives, and the loading of the MPI module. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* Whether an all-reduce with a flag has ended, and saw in passing that its result is finite. It may not have looked. */
bool ddprt_work_is_known_finite(const ddprt_work *work);

/* libddprt_mpi.so fills this in `ddprt_mpi_open`. It exports the functions of internal/job.h too. */
typedef struct {
    ddprt_status (*join)(ddprt_comm **world);
    ddprt_status (*set_timeout)(double seconds);
    void (*abort)(const char *message);
} ddprt_job_module;

/* Loads the module, which does not start MPI. */
ddprt_status ddprt_job_load(const ddprt_job_module **module);

#pragma GCC visibility pop
