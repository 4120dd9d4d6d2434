/* What a rank and the launcher tell each other. Under `ddprt -n` it lies in memory that the two share, so the launcher
 * can still read it after the rank has been killed. Otherwise it is the rank's own. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "comm/label.h"

typedef enum { DDPRT_RANK_LOADING, DDPRT_RANK_JOINING, DDPRT_RANK_JOINED, DDPRT_RANK_LEFT } ddprt_rank_stage;

/* A fault is a rank that died, hung or fell silent. A restart may cure a fault, but not an error. */
typedef enum { DDPRT_FAILURE_NONE, DDPRT_FAILURE_ERROR, DDPRT_FAILURE_FAULT } ddprt_failure;

/* A rank on another host shares no memory with the launcher, and reports a fault by this exit code. */
enum { DDPRT_EXIT_REMOTE_FAULT = 124 };

typedef struct ddprt_rank_status {
    _Atomic ddprt_rank_stage stage;
    _Atomic ddprt_failure failure; /* set by the rank that prints the job's error message */
    atomic_bool catches_signals, has_sigterm;
    atomic_int signal;            /* the first that asked the rank to stop */
    atomic_int exit_code;         /* for the job, if all its ranks end well */
    pid_t starter;                /* mpirun */
    char site[DDPRT_SITE_NBYTES]; /* the file and line of the last collective */
} ddprt_rank_status;

/* Records a signal that asks the rank to stop. Safe in a signal handler. */
static inline void ddprt_status_note_signal(ddprt_rank_status *status, int number) {
    atomic_compare_exchange_strong(&status->signal, &(int){0}, number);
    if (number == SIGTERM)
        status->has_sigterm = true;
}

/* For a signal handler, with the time in seconds. A second SIGINT ends the job at once. */
static inline bool ddprt_is_second_sigint(int number, double now) {
    static _Atomic double first_at;
    const double same_within = 0.05; /* `timeout` sends one signal twice: to the process, and to its group */
    double earlier = 0;
    return number == SIGINT && !atomic_compare_exchange_strong(&first_at, &earlier, now) && now - earlier > same_within;
}

ddprt_rank_status *ddprt_own_status(void);
bool ddprt_status_is_shared(void);
/* Records that this rank will print the job's error message. Returns the code to exit with, in place of `code`. */
int ddprt_status_note_failure(ddprt_failure failure, int code);
/* The mpirun, or the daemon, that started this rank. Under `ddprt -n` that is not the rank's parent. */
pid_t ddprt_rank_starter(void);
