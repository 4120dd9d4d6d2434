/* What the launcher and the ranks do alike about the signals that ask a job to stop. */
#ifndef DDPRT_SIGNALS_H
#define DDPRT_SIGNALS_H

#include <signal.h>
#include <stdbool.h>

/* Leaves alone a signal that is ignored, as under nohup. `before` may be NULL. */
void ddprt_signal_handle(int number, void (*handler)(int), struct sigaction *before);
/* Counts a signal, and says whether it is a second SIGINT. Safe in a handler. */
bool ddprt_signal_insists(int number);
bool ddprt_signal_asks_to_stop(int number);
/* For a handler of SIGTSTP: stops this process as if it had none, and returns when it is continued. */
void ddprt_signal_suspend_self(void);

#endif
