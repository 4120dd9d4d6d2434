/* The launcher's stderr: what the ranks write, with one message in place of mpirun's notices about a failure. */
#ifndef DDPRT_RELAY_H
#define DDPRT_RELAY_H

#include <signal.h>

/* Copies `errors` to stderr until it ends. `*stopped_by` is the signal that the launcher has had, or 0. */
void ddprt_relay_errors(int errors, int ranks, const volatile sig_atomic_t *stopped_by);

#endif
