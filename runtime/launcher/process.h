/* Starting a child command, and catching the signals that are meant for it. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Both functions run in a signal handler. `on_signal` gets SIGINT, SIGTERM, SIGUSR1, SIGHUP and SIGPIPE. SIGTSTP still
 * stops this process, between a call of `set_suspended` with true and one with false. An ignored signal stays so. */
void ddprt_catch_signals(void (*on_signal)(int), void (*set_suspended)(bool));
void ddprt_release_signals(void);

/* Like fork, but the child has these streams, no stdin, and a process group of its own, so that it gets the terminal's
 * signals only from us. It gets `death_signal` when this process dies. */
pid_t ddprt_fork(int output, int errors, int death_signal);
_Noreturn void ddprt_exec(const char *const *argv, const char *remedy);

/* The exit code that a shell gives for a status of waitpid. */
int ddprt_exit_code(int wait_status);
double ddprt_now(void);
