#pragma once

#include "error.h"

/* For the MPI job. Unless the user has chosen a count, it takes this rank's share of the cores that it has in common
 * with `ranks_on_my_cores` ranks, itself included, and of the container's CPU quota. */
DDPRT_EXPORT void ddprt_threads_share(int ranks_on_my_cores, int ranks_on_host);
/* Whether this rank has a core that no compute thread uses. */
bool ddprt_threads_leave_a_core(void);
