/* The launcher's watch over a running job: it passes signals on, and ends a job that cannot end itself. */
#ifndef DDPRT_SUPERVISOR_H
#define DDPRT_SUPERVISOR_H

#include <ddprt.h>
#include <sys/types.h>

void ddprt_supervisor_catch_signals(int ranks);
void ddprt_supervisor_release_signals(void);
/* Relays mpirun's stdout and stderr until mpirun has ended, and says why it did. */
ddprt_status ddprt_supervise(int *exit_code, bool *is_fault, pid_t mpirun, int output, int errors);

#endif
