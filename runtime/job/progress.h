/* Tells a rank that is on its way to the next step from one that is stuck, once a signal has asked it to stop. */
#ifndef DDPRT_PROGRESS_H
#define DDPRT_PROGRESS_H

#include <stdbool.h>

/* Between the calls with true and with false the rank is saving its work, which may take any time. */
void ddprt_progress_set_saving(bool is_saving);

/* For the watchdog, at each tick: counts `elapsed` seconds of the rank's own time. Returns the signal that the rank has
 * now left unheeded for the `limit` that it has been given, or 0. */
int ddprt_progress_overdue_signal(double *limit, double elapsed, double timeout);

#endif
