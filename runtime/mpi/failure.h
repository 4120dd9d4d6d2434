/* How a job in trouble ends: the ranks' watchdogs say where each rank is, and one of them prints that. */
#pragma once

#include <mpi.h>

#include "mpi/report.h"

/* A collective. Nothing else may use `control`, and a lone rank does not. */
ddprt_status ddprt_failure_prepare(MPI_Comm control, int rank, int size);
/* Whether another rank has raised the alarm. */
bool ddprt_failure_has_alarm(void);
_Noreturn void ddprt_failure_end_job(bool raise_alarm, ddprt_rank_report (*make_report)(void));
/* Ends all ranks of the job with this code, and with as few words from Open MPI as can be. */
_Noreturn void ddprt_mpi_abort_quietly(int code);
