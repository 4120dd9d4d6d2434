/* The state of this rank's part in the job. */
#ifndef DDPRT_JOB_H
#define DDPRT_JOB_H

#include "comm/work.h"

/* Waits until every rank has come to the end of its program. */
ddprt_status ddprt_comm_leave(ddprt_comm *world);
/* Has the job left before the exit handlers registered so far run, such as those that take a device apart. */
void ddprt_job_leave_first(void);
int ddprt_job_size(void);
/* Whether all its ranks are on one host, and talk through its memory. */
bool ddprt_job_shares_memory(void);

#endif
