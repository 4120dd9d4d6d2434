/* For the bindings: what experiments need: child commands and TensorBoard's records. */
#ifndef DDPRT_INTERNAL_EXPERIMENTS_H
#define DDPRT_INTERNAL_EXPERIMENTS_H

#include <ddprt.h>

#pragma GCC visibility push(default)

/* While this is on, SIGINT, SIGTERM and SIGHUP do not end this process: they go to the child, if one is running.
 * SIGTSTP stops both. */
void ddprt_child_take_signals(bool on);
/* The last signal so taken, or 0. */
int ddprt_child_signal(void);
/* Runs the program argv[0], with no shell, and blocks until it ends. All that it prints goes to our stderr, and the
 * end of that is left in `tail` as a string. A death by signal N gives the exit code 128 + N. */
ddprt_status ddprt_child_run(int *exit_code, char *tail, size_t tail_nbytes, const char *const *argv);

/* Writes `data` as a TFRecord, which is 16 bytes longer. */
void ddprt_tfrecord_frame(void *record, const void *data, size_t nbytes);

#pragma GCC visibility pop
#endif
