/* Calls with f32 that travels in 16 bits. The scale stays on the device, so the host waits for nothing. */
#include "cuda/combine.h"
#include "peers.h"

/* The scratch holds the largest magnitude, and then the halves. A sendrecv has each of the two twice. */
enum { HEAD_NBYTES = 256 };

size_t ddprt_peers_halves_nbytes(const ddprt_call *call) {
    return HEAD_NBYTES + ddprt_call_narrowed_nbytes(call);
}

static ddprt_status find_largest(int32_t *largest, ddprt_peers *peers, const ddprt_call *call) {
    cudaStream_t stream = ddprt_peers_stream(peers);
    DDPRT_CUDA_TRY(cudaMemsetAsync(largest, 0, DDPRT_ALIGNED_NBYTES, stream), "clearing a collective's scale");
    if (call->wire == DDPRT_F16 && ddprt_call_sends(call) && call->sent_count)
        ddprt_cuda_raise_to_largest(largest, call->sent, call->sent_count, peers->stream);
    return DDPRT_OK;
}

ddprt_status ddprt_peers_move_narrowed(ddprt_peers *peers, const ddprt_call *call) {
    int32_t *largest = (int32_t *)ddprt_peers_halves.data;
    uint16_t *halves = (uint16_t *)(ddprt_peers_halves.data + HEAD_NBYTES);
    ddprt_call narrowed = ddprt_call_narrowed(call, halves);
    ddprt_narrowing how = {call->wire, largest, ddprt_call_terms(call)};
    if (call->wire == DDPRT_F16) {
        DDPRT_TRY(find_largest(largest, peers, call));
        DDPRT_TRY(ddprt_peers_take_max(peers, largest));
    }
    if (ddprt_call_sends(call) && call->sent_count)
        ddprt_cuda_to_halves(halves, call->sent, how, call->sent_count, peers->stream);
    DDPRT_TRY(ddprt_peers_move(peers, &narrowed));
    if (ddprt_call_receives(call) && call->received_count)
        ddprt_cuda_from_halves(call->received, narrowed.received, how, call->received_count, peers->stream);
    return DDPRT_OK;
}

/* The sender alone picks the scale, so its largest magnitude leads its message. */
static ddprt_span narrowed_message(char *start, size_t count) {
    return (ddprt_span){start, DDPRT_ALIGNED_NBYTES + count * sizeof(uint16_t)};
}

static uint16_t *halves_in(ddprt_span message) {
    return (uint16_t *)(message.data + DDPRT_ALIGNED_NBYTES);
}

static ddprt_narrowing narrowing_of(ddprt_span message, const ddprt_call *call) {
    return (ddprt_narrowing){call->wire, (const int32_t *)message.data, 1};
}

ddprt_status ddprt_peers_sendrecv(ddprt_peers *peers, const ddprt_call *send, const ddprt_call *recv) {
    ddprt_span sent = {(char *)send->sent, ddprt_call_sent_nbytes(send)};
    ddprt_span received = {recv->received, ddprt_call_received_nbytes(recv)};
    bool narrows = send->wire != DDPRT_F32 && sent.nbytes, widens = recv->wire != DDPRT_F32 && received.nbytes;
    if (narrows) {
        sent = narrowed_message(ddprt_peers_halves.data, send->sent_count);
        DDPRT_TRY(find_largest((int32_t *)sent.data, peers, send));
        ddprt_cuda_to_halves(halves_in(sent), send->sent, narrowing_of(sent, send), send->sent_count, peers->stream);
    }
    if (widens) {
        size_t offset = narrows ? ddprt_round_up(sent.nbytes, DDPRT_ALIGNED_NBYTES) : 0;
        received = narrowed_message(ddprt_peers_halves.data + offset, recv->received_count);
    }
    DDPRT_TRY(ddprt_peers_begin(peers));
    DDPRT_TRY(ddprt_peers_send(peers, sent, send->peer));
    DDPRT_TRY(ddprt_peers_recv(peers, received, recv->peer));
    DDPRT_TRY(ddprt_peers_end());
    if (widens)
        ddprt_cuda_from_halves(recv->received, halves_in(received), narrowing_of(received, recv), recv->received_count,
                               peers->stream);
    return ddprt_cuda_status(ddprt_peers_queue(peers)->failure, "a collective's kernel");
}
