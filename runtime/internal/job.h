/* For the bindings: a rank's part in the MPI job. These functions are in libddprt_mpi.so. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* ---- Launching ---- */

struct ddprt_rank_status;

bool ddprt_job_is_launched(void); /* whether mpirun or srun started this process as a rank */
/* Fails under a launcher of several processes that Open MPI cannot join: each would train alone, as rank 0. */
ddprt_status ddprt_job_expect_supported_launcher(void);
/* The width of the terminal that stderr ends up on, or 0 if it is not one. */
int ddprt_job_terminal_columns(void);
/* For a rank of `ddprt -n`, before it joins. `shared` is NULL if the launcher is on another host. */
void ddprt_job_attach_launcher(struct ddprt_rank_status *shared);
/* For the launcher: prints the job's error message, with the file and line of each rank's last collective. */
void ddprt_job_report_cause(const char *cause, const char *const *sites, int ranks);

/* ---- Where a rank is ---- */

/* The name of a rank's host; "" in a job on one host. */
const char *ddprt_job_host_of(int rank);
/* "nccl" or "staged": how all ranks' collectives of device memory travel. NULL before the first. */
const char *ddprt_job_device_transport(void);

/* Where the program is, for the watchdog's message. 0 is "none". */
void ddprt_job_set_position(int64_t step, int bucket);
/* Names what this rank is running, which must end within the timeout. NULL says that it has ended. */
void ddprt_job_watch(const char *activity);

/* ---- Signals ---- */

/* From now on SIGINT, SIGTERM and SIGUSR1, to this rank or to the launcher, are only noted; a second SIGINT still ends
 * the job at once. Every rank calls it, on the thread that computes. It joins the job. */
ddprt_status ddprt_job_catch_signals(void);
/* Records that the program is making progress. A rank that makes none after a signal ends the job. */
void ddprt_job_note_progress(void);
/* Restores the signals' earlier handlers. ddprt_job_caught_signal keeps its answer. */
void ddprt_job_release_signals(void);
/* The first signal that was caught, or 0. Ranks may learn of it at different times, or not at all. */
int ddprt_job_caught_signal(void);
/* The code, from 0 to 255, that the job exits with if all its ranks end well. One rank's call is enough. */
ddprt_status ddprt_job_set_exit_code(int code);

#pragma GCC visibility pop
