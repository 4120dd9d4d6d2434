/* A rank's part in the MPI job: what the files of this module, other than the transport's, call in each other. */
#pragma once

#include <mpi.h>

#include "error.h"
#include "internal/job.h"
#include "mpi/rank_status.h"

/* ---- What started this process (environment.c) ---- */

/* The number of ranks that mpirun or srun started; 0 without either. */
int ddprt_launcher_size(void);
/* For a rank whose mpirun has been killed: removes the session folder and shared memory that mpirun left. */
void ddprt_remove_mpirun_files(pid_t mpirun);

/* ---- The ranks' hosts (hosts.c) ---- */

/* A collective. */
ddprt_status ddprt_hosts_learn(MPI_Comm comm, int rank, int size);
bool ddprt_hosts_is_shared(int rank, int other);
/* The first rank that is not on rank 0's host; 0 in a job on one host. */
int ddprt_hosts_first_elsewhere(void);
/* Ends mpirun's daemon on this host, if one started this rank, and says whether one did. A daemon that is cut off
 * would stay until TCP gives up, which takes many minutes. */
bool ddprt_hosts_stop_daemon(void);
/* The same for mpirun, which would wait as long for that daemon. The other daemons end their ranks when it goes. */
bool ddprt_hosts_stop_mpirun(void);

/* ---- --link (slow_link.c) ---- */

/* Puts this rank's connections in its own class, if there is one. Every rank calls it. */
ddprt_status ddprt_slow_link_join(MPI_Comm comm, int rank, int size);

/* ---- Signals (signals.c) ---- */

/* The watchdog calls this at each tick, with the seconds that have passed. Returns the signal that asked the rank to
 * stop, if the rank has since made no progress for `*limit` seconds, and otherwise 0. */
int ddprt_overdue_signal(double *limit, double elapsed, double timeout);

/* ---- A failed job's message (report.c) ---- */

/* In order of how well each explains a failure. */
typedef enum {
    DDPRT_TROUBLE_NONE,
    DDPRT_TROUBLE_TIMEOUT,
    DDPRT_TROUBLE_SIGNAL,
    DDPRT_TROUBLE_MISMATCH,
    DDPRT_TROUBLE_ERROR
} ddprt_trouble;

typedef struct {
    bool answered, is_waiting; /* a rank that waits for the others is not the cause */
    ddprt_trouble trouble;
    int signal;      /* that it has failed to act on */
    double timeout;  /* the limit that it has run into */
    char text[4000]; /* the error, or else what the rank is doing */
} ddprt_rank_report;

/* Prints what went wrong, given every rank's report. Returns the job's exit code. */
int ddprt_report_failure(const ddprt_rank_report *reports, int size);
/* The same, where the cause is known from elsewhere. */
void ddprt_report_cause(const char *cause, const ddprt_rank_report *reports, int size);

/* ---- Ending a failed job (failure.c) ---- */

/* A collective. Nothing else may use `control`, and a lone rank does not. */
ddprt_status ddprt_failure_prepare(MPI_Comm control, int rank, int size);
/* Whether another rank has raised the alarm. */
bool ddprt_failure_has_alarm(void);
_Noreturn void ddprt_failure_end_job(bool raise_alarm, ddprt_rank_report (*make_report)(void));
/* Ends all ranks of the job with this code, and with as few words from Open MPI as can be. */
_Noreturn void ddprt_mpi_abort_quietly(int code);

/* ---- The watchdog (watchdog.c) ---- */

/* `control` is the watchdogs' own communicator, and is not used by a lone rank. */
ddprt_status ddprt_watchdog_start(MPI_Comm control, ddprt_comm *world);
void ddprt_watchdog_stop(void);
_Noreturn void ddprt_watchdog_end_job(ddprt_trouble trouble, const char *error);
/* These are ddprt_job_set_timeout and ddprt_job_abort. */
ddprt_status ddprt_watchdog_set_timeout(double seconds);
void ddprt_watchdog_abort(const char *message);
