/* A thread on each rank that notices a stall, and that ends the job with one message when any rank is in trouble. */
#ifndef DDPRT_WATCHDOG_H
#define DDPRT_WATCHDOG_H

#include <mpi.h>

#include "comm/work.h"
#include "job/report.h"

/* `control` is the watchdogs' own communicator, and is not used by a lone rank. */
ddprt_status ddprt_watchdog_start(MPI_Comm control, int rank, int size);
void ddprt_watchdog_stop(void);
_Noreturn void ddprt_watchdog_end_job(ddprt_trouble trouble, const char *error);
/* For the program's thread. */
const ddprt_position *ddprt_watchdog_position(void);

#endif
