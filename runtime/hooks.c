/* The built-in hooks that are written in C. */
#include "error.h"

ddprt_status ddprt_hook_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    return ddprt_comm_allreduce(work, comm, NULL, buffer, DDPRT_MEAN);
}

ddprt_status ddprt_hook_fp16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    DDPRT_TRY(ddprt_comm_with_wire(&comm, comm, DDPRT_F16));
    return ddprt_hook_allreduce(work, comm, buffer);
}

ddprt_status ddprt_hook_bf16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer) {
    DDPRT_TRY(ddprt_comm_with_wire(&comm, comm, DDPRT_BF16));
    return ddprt_hook_allreduce(work, comm, buffer);
}
