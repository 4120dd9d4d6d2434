/* Collectives of f32 that travel in 16 bits. The scale stays on the device, so the host waits for nothing. */
#include "cuda/combine.h"
#include "peers.h"

enum { HEAD_NBYTES = 256, LEAST_NBYTES = 16 << 20 };

/* The communication stream runs one collective at a time, so one area serves all: the largest magnitude, and then the
 * halves. An outgrown one is kept: cudaFree would wait for collectives whose peers may be waiting for this rank. */
static ddprt_status reserve(char **area, size_t nbytes) {
    static ddprt_span kept;
    if (nbytes > kept.nbytes) {
        size_t grown = kept.nbytes ? 2 * kept.nbytes : LEAST_NBYTES;
        kept.nbytes = nbytes > grown ? nbytes : grown;
        DDPRT_CUDA_TRY(cudaMalloc((void **)&kept.data, kept.nbytes), "allocating room for a 16-bit collective");
    }
    *area = kept.data;
    return DDPRT_OK;
}

static ddprt_status agree_on_largest(int32_t *largest, ddprt_peers *peers, const ddprt_call *call) {
    cudaStream_t stream = ddprt_peers_queue(peers)->stream;
    DDPRT_CUDA_TRY(cudaMemsetAsync(largest, 0, sizeof *largest, stream), "clearing a collective's scale");
    if (ddprt_call_sends(call) && call->sent_count)
        ddprt_cuda_raise_to_largest(largest, call->sent, call->sent_count, peers->stream);
    return ddprt_nccl_status(
        ddprt_nccl.AllReduce(largest, largest, 1, DDPRT_NCCL_I32, DDPRT_NCCL_MAX, peers->nccl, stream),
        "ncclAllReduce");
}

ddprt_status ddprt_peers_move_narrowed(ddprt_peers *peers, const ddprt_call *call) {
    char *area;
    DDPRT_TRY(reserve(&area, HEAD_NBYTES + ddprt_call_narrowed_nbytes(call)));
    uint16_t *halves = (uint16_t *)(area + HEAD_NBYTES);
    ddprt_call narrowed = ddprt_call_narrowed(call, halves);
    ddprt_narrowing how = {call->wire, (int32_t *)area, ddprt_call_terms(call)};
    if (call->wire == DDPRT_F16)
        DDPRT_TRY(agree_on_largest((int32_t *)area, peers, call));
    if (ddprt_call_sends(call) && call->sent_count)
        ddprt_cuda_to_halves(halves, call->sent, how, call->sent_count, peers->stream);
    DDPRT_TRY(ddprt_peers_move(peers, &narrowed));
    if (ddprt_call_receives(call) && call->received_count)
        ddprt_cuda_from_halves(call->received, narrowed.received, how, call->received_count, peers->stream);
    return DDPRT_OK;
}
