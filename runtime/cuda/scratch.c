/* The device memory that collectives keep between calls. */
#include "peers.h"

enum { LEAST_HALVES_NBYTES = 16 << 20 };

char *ddprt_peers_inbox;
ddprt_span ddprt_peers_halves;

static ddprt_status allocate(char **data, const ddprt_peers *peers, size_t nbytes, const char *doing) {
    return ddprt_cuda_allocate((void **)data, nbytes, ddprt_peers_stream(peers), doing);
}

static void free_halves(void) {
    ddprt_cuda_free(ddprt_peers_halves.data);
    ddprt_peers_halves = (ddprt_span){NULL, 0};
}

/* Without a host an outgrown area is kept: cudaFree would wait for collectives whose peers may wait for this rank. */
static ddprt_status reserve_halves(const ddprt_peers *peers, size_t nbytes) {
    size_t grown = ddprt_peers_halves.nbytes ? 2 * ddprt_peers_halves.nbytes : LEAST_HALVES_NBYTES;
    if (nbytes <= ddprt_peers_halves.nbytes)
        return DDPRT_OK;
    if (ddprt_cuda_host)
        free_halves();
    else if (grown > nbytes)
        nbytes = grown;
    char *data;
    DDPRT_TRY(allocate(&data, peers, nbytes, "allocating room for a 16-bit collective"));
    ddprt_peers_halves = (ddprt_span){data, nbytes};
    return DDPRT_OK;
}

ddprt_status ddprt_peers_reserve(const ddprt_peers *peers, const ddprt_call *call) {
    if (call->wire != DDPRT_F32)
        DDPRT_TRY(reserve_halves(peers, ddprt_peers_halves_nbytes(call)));
    if (ddprt_peers_inbox || !ddprt_peers_need_inbox(peers, call))
        return DDPRT_OK;
    char *data;
    DDPRT_TRY(allocate(&data, peers, DDPRT_INBOX_NBYTES, "allocating 32 MiB for collectives"));
    ddprt_peers_inbox = data;
    return DDPRT_OK;
}

void ddprt_cuda_free_scratch(void) {
    ddprt_cuda_free(ddprt_peers_inbox);
    ddprt_peers_inbox = NULL;
    free_halves();
}
