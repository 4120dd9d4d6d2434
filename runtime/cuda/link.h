#ifndef DDPRT_CUDA_LINK_H
#define DDPRT_CUDA_LINK_H

#include "device/link.h"

/* Makes the communication stream. NCCL is not loaded until ranks introduce themselves. */
ddprt_status ddprt_cuda_link_open(const ddprt_link **link, int gpu, int priority);
/* Makes the GPU the calling thread's. */
ddprt_status ddprt_cuda_link_enter(void);

/* The link's entries that concern NCCL's connections. */
ddprt_status ddprt_cuda_connections_open(ddprt_link *link, ddprt_stream *stream);
/* Never returns once NCCL's work has been cut short, for its results would be garbage. The process is about to end. */
void ddprt_cuda_halt_if_aborted(void);

#endif
