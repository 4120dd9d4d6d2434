/* Which host each rank is on, learnt at the start because a host that is cut off cannot be asked. */
#pragma once

#include <mpi.h>
#include <stdbool.h>

#include "error.h"

/* A collective. */
ddprt_status ddprt_hosts_learn(MPI_Comm comm, int rank, int size);
/* "" in a job on one host. */
const char *ddprt_hosts_name(int rank);
bool ddprt_hosts_is_shared(int rank, int other);
/* The first rank that is not on rank 0's host; 0 in a job on one host. */
int ddprt_hosts_first_elsewhere(void);
/* Ends mpirun's daemon on this host, if one started this rank, and says whether one did. A daemon that is cut off
 * would stay until TCP gives up, which takes many minutes. */
bool ddprt_hosts_stop_daemon(void);
/* The same for mpirun itself, which would wait as long for that daemon. The other daemons end their ranks when it goes.
 */
bool ddprt_hosts_stop_mpirun(void);
