// The top-k codec. A sender's positions are distinct, so one launch for each sender adds in a fixed order with no
// atomics.
#include "access.cuh"
#include "entries.cuh"
#include "sequence/entries.cuh"

namespace ddprt {
namespace {

__global__ void clear_sent_kernel(float *residual, const int32_t *positions, size_t k) {
    for (size_t i = thread_index(); i < k; i += thread_count())
        residual[positions[i]] = 0;
}

__global__ void add_entries_kernel(float *buffer, size_t count, const float *values, const int32_t *positions,
                                   size_t length, float senders, ddprt_fault *fault) {
    for (size_t i = thread_index(); i < length; i += thread_count()) {
        int32_t position = positions[i];
        if ((size_t)position >= count)
            note_fault(fault, DDPRT_FAULT_POSITION, position, (int64_t)count);
        else if (i > 0 && position <= positions[i - 1])
            note_fault(fault, DDPRT_FAULT_ORDER, position, positions[i - 1]);
        else
            buffer[position] += values[i] / senders;
    }
}

} // namespace

void topk_encode(float *values, int32_t *positions, float *residual, const float *before, const float *buffer,
                 size_t count, size_t k, ddprt_stream *stream) {
    if (!residual)
        return topk(values, positions, buffer, 1, count, k, true, stream);
    // A call that runs out of scratch memory is retried, so it must not have changed the residual. Short rows need
    // none.
    if (take_topk_of_sum(values, positions, residual, before, buffer, count, k, stream))
        return;
    sequence::add(residual, before, buffer, 1, count, stream); // on CUDA, its sum may be an operand
    topk(values, positions, residual, 1, count, k, true, stream);
    launch(clear_sent_kernel, thread_each(k, stream), stream, residual, positions, k);
}

void topk_decode(float *buffer, size_t count, const float *values, const int32_t *positions, const size_t *lengths,
                 size_t senders, ddprt_stream *stream) {
    binary(buffer, DDPRT_F32, DDPRT_ASSIGN, {nullptr, 0, 0}, count, stream);
    for (size_t sender = 0, start = 0; sender < senders; start += lengths[sender++])
        if (lengths[sender] > 0)
            launch(add_entries_kernel, thread_each(lengths[sender], stream), stream, buffer, count, values + start,
                   positions + start, lengths[sender], (float)senders, stream->fault);
}

} // namespace ddprt
