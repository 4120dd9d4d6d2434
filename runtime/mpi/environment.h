/* What started this process, as far as its environment tells. */
#pragma once

#include <sys/types.h>

/* The number of ranks that mpirun or srun started; 0 without either. */
int ddprt_launcher_size(void);
/* For a rank whose mpirun has been killed: removes the session folder and shared memory that mpirun left. */
void ddprt_remove_mpirun_files(pid_t mpirun);
