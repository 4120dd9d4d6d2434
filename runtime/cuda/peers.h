/* The GPUs of one communicator, connected by NCCL, and the collectives between them. */
#pragma once

#include "nccl_library.h"

struct ddprt_peers {
    ddprt_nccl_comm nccl;
    int rank, size;
    ddprt_stream *stream; /* the communication stream, which all communicators share */
    ddprt_peers *next;
    /* The flag of the collective being launched, until it has been sent; and the buffer for the ranks' maximum. */
    const int32_t *flag_to_send;
    int32_t *flag_received;
    ddprt_span *received, *sent; /* an entry a rank: what ddprt_peers_exchange moves */
    ddprt_span spans[];
};

static inline ddprt_cuda_queue *ddprt_peers_queue(const ddprt_peers *peers) {
    return peers->stream->native;
}

/* All ranks call it, even with nothing to move. This rank's own entries are left out. */
ddprt_status ddprt_peers_exchange(ddprt_peers *peers);
/* An allreduce, a reduce or a reduce_scatter, of any dtype, with the CPU's arithmetic. */
ddprt_status ddprt_peers_reduce_in_slices(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_move(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_move_narrowed(ddprt_peers *peers, const ddprt_call *call);
ddprt_status ddprt_peers_launch(ddprt_peers *peers, const ddprt_call *call, int32_t *flag);
