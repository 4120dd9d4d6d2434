/* A rank's part in --link. The launcher (cli/slow_link.lua) gives the loopback a rate-limited class for each rank. */
#pragma once

#include <ddprt.h>
#include <mpi.h>

/* Puts this rank's connections in its own class, if there is one. Every rank calls it. */
ddprt_status ddprt_slow_link_join(MPI_Comm comm, int rank, int size);
