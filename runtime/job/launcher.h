/* What started this process, as far as its environment tells. */
#ifndef DDPRT_LAUNCHER_H
#define DDPRT_LAUNCHER_H

#include <ddprt.h>

/* What mpirun or srun says; 0 without either. */
int ddprt_launcher_size(void);
int ddprt_launcher_rank(void);
/* Fails under a launcher of several processes that Open MPI cannot join: each would train alone, as rank 0. */
ddprt_status ddprt_launcher_expect_supported(void);
/* Whether a batch system has lent hosts, which mpirun may use. */
bool ddprt_job_is_in_allocation(void);
/* For the process that becomes mpirun: it must not take itself for a rank of the Slurm step that it runs in. */
void ddprt_launcher_leave_step(void);

#endif
