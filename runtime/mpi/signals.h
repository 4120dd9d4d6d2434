#pragma once

/* The watchdog calls this at each tick, with the seconds that have passed. Returns the signal that asked the rank to
 * stop, if the rank has since made no progress for `*limit` seconds, and otherwise 0. */
int ddprt_overdue_signal(double *limit, double elapsed, double timeout);
