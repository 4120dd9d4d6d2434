#pragma once

#include "device/comm_stream.h"

/* Makes the communication stream. NCCL is not loaded until the first collective of device memory. */
ddprt_status ddprt_cuda_comm_stream_open(const ddprt_comm_stream **table, int gpu, int priority);
/* Makes this rank's GPU the calling thread's current device. */
ddprt_status ddprt_cuda_enter(void);

/* The table's entries that concern NCCL's connections. */
ddprt_status ddprt_cuda_connections_open(ddprt_comm_stream *table, ddprt_stream *stream);
/* Never returns once a failed MPI job has aborted NCCL, because the results would be garbage. The process is ending. */
void ddprt_cuda_halt_if_aborted(void);
