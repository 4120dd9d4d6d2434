#include "path.h"

#define ENTRY(name) .name = ON_PATH(name),

const ddprt_cpu_table ON_PATH(table) = {.kernels = {FOR_EACH_KERNEL(ENTRY)}, FOR_EACH_COLLECTIVE_KERNEL(ENTRY)};
