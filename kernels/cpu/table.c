#include "path.h"

#define ENTRY(name) .name = ON_PATH(name),
#define DECLARE_FAMILY(name) extern const struct ddprt_##name##_kernels ON_PATH(name##_table);
#define FAMILY(name) .name = &ON_PATH(name##_table),

DDPRT_FOR_EACH_FAMILY(DECLARE_FAMILY)

const ddprt_cpu_table ON_PATH(table) = {.kernels = {DDPRT_FOR_EACH_KERNEL(ENTRY) DDPRT_FOR_EACH_FAMILY(FAMILY)},
                                        FOR_EACH_COLLECTIVE_KERNEL(ENTRY)};
