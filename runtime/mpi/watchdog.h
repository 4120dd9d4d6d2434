/* A thread on each rank that notices a stall, and that ends the job with one message when any rank is in trouble. */
#pragma once

#include <mpi.h>

#include "mpi/report.h"

/* `control` is the watchdogs' own communicator, and is not used by a lone rank. */
ddprt_status ddprt_watchdog_start(MPI_Comm control, ddprt_comm *world);
void ddprt_watchdog_stop(void);
_Noreturn void ddprt_watchdog_end_job(ddprt_trouble trouble, const char *error);
/* These are ddprt_job_set_timeout and ddprt_job_abort. */
ddprt_status ddprt_watchdog_set_timeout(double seconds);
void ddprt_watchdog_abort(const char *message);
