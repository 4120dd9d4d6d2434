/* For the bindings: starting ranks and other commands. Only the ddprt executable has these functions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(default)

typedef struct {
    int ranks;
    double timeout;        /* seconds for which a rank may stay stopped, or keep the others from starting */
    bool is_in_allocation; /* of a batch system, so that ranks may be on other hosts */
} ddprt_launch_options;

typedef struct {
    int exit_code;
    bool is_fault;    /* a rank died or hung, and the user had not asked the job to stop */
    int stdout_error; /* the errno of a failed write, or 0 */
    char cause[200];  /* why the job ended; empty if it ended well, or if a rank has said why */
} ddprt_launch_result;

/* Runs mpirun's command line, whose ranks must run this executable, and waits for the job to end. */
ddprt_launch_result ddprt_launch(const char *const *argv, const ddprt_launch_options *options);
/* The file and line of a rank's last collective in the last launch, or "". */
const char *ddprt_launch_last_site(int rank);
/* On a rank: what it shares with the launcher. NULL unless the launcher is ours, and on this host. */
struct ddprt_rank_status *ddprt_launcher_status(void);
/* Moves this process, which must have one thread, into a new network namespace that it may configure. Sets errno. */
bool ddprt_enter_private_network(void);

enum { DDPRT_MOST_CHILDREN = 256 };

typedef struct {
    int slot;
    int nbytes;    /* of `text`; 0 once the child has ended */
    int exit_code; /* then; 128 + N after signal N */
    char text[8192];
} ddprt_child_event;

/* While this is on, a signal that would end this process goes to the children instead, and SIGTSTP stops them too. */
void ddprt_child_forward_signals(bool on);
/* The last signal so taken, or 0. */
int ddprt_child_signal(void);
/* Lists the cores that this process may run on. Returns how many, or -1 with errno set. */
int ddprt_allowed_cores(int *cores, int most);
/* Starts a program on these cores, or on ours if there are none. Returns its slot, or -1 with errno set. */
int ddprt_child_start(const char *const *argv, const int *cores, int core_count);
/* Waits until a child prints, to either stream, or ends. Sets errno if it fails. */
bool ddprt_child_wait(ddprt_child_event *event);

#pragma GCC visibility pop
