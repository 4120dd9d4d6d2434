/* For the MPI module, which cannot link to the kernels' own symbols. */
#pragma once

#include "cpu/cpu.h"
#include "error.h"

DDPRT_EXPORT const ddprt_cpu_table *ddprt_cpu_kernels(void);
/* The index of the vector path in use, from the slowest. */
DDPRT_EXPORT int ddprt_cpu_get_path(void);
DDPRT_EXPORT void ddprt_cpu_set_path(int index);
