/* The built-in hooks that are written in C. */
#include <ddprt.h>

ddprt_status ddprt_hook_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    return ddprt_comm_allreduce(work, comm, buffer, DDPRT_MEAN);
}
