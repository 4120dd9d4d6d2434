/* Helpers on a ddprt_call, for the core and for the modules that carry calls out. */
#pragma once

#include <ddprt_embed.h>
#include <stdlib.h>

#include "span.h"

static inline size_t ddprt_least(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Grows a buffer that is kept between calls, and returns its data, or NULL. The old contents are lost. */
static inline void *ddprt_span_reserve(ddprt_span *kept, size_t nbytes) {
    if (!kept->data || nbytes > kept->nbytes) {
        free(kept->data);
        *kept = (ddprt_span){(char *)calloc(1, nbytes + 1), nbytes};
    }
    return kept->data;
}

/* An all-reduce that leaves in `values` the ranks' maximum of each. */
static inline ddprt_call ddprt_call_of_max(void *values, ddprt_dtype dtype, size_t count) {
    return (ddprt_call){.kind = DDPRT_CALL_ALLREDUCE,
                        .dtype = dtype,
                        .op = DDPRT_MAX,
                        .sent = values,
                        .received = values,
                        .sent_count = count,
                        .received_count = count};
}

static inline size_t ddprt_call_sent_nbytes(const ddprt_call *call) {
    return call->sent_count * ddprt_dtype_nbytes(call->dtype);
}

static inline size_t ddprt_call_received_nbytes(const ddprt_call *call) {
    return call->received_count * ddprt_dtype_nbytes(call->dtype);
}

static inline bool ddprt_call_is_in_place(const ddprt_call *call) {
    return call->kind == DDPRT_CALL_ALLREDUCE || call->kind == DDPRT_CALL_REDUCE || call->kind == DDPRT_CALL_BROADCAST;
}

/* Whether this rank's own values count. */
static inline bool ddprt_call_sends(const ddprt_call *call) {
    return call->kind != DDPRT_CALL_BROADCAST || call->group.rank == call->root;
}

static inline bool ddprt_call_receives(const ddprt_call *call) {
    return call->kind != DDPRT_CALL_REDUCE || call->group.rank == call->root;
}

/* Whether ncclAllReduce can make it. */
static inline bool ddprt_call_suits_nccl(const ddprt_call *call) {
    return call->kind == DDPRT_CALL_ALLREDUCE && call->dtype == DDPRT_F32 && call->wire == DDPRT_F32 &&
           (call->op == DDPRT_SUM || call->op == DDPRT_MEAN);
}

/* A mean as a sum in f32. The terms are first divided by a power of two, which is exact and keeps the sum from
 * overflowing. What is left of the rank count then divides the sum, unless it is 1. */
typedef struct {
    float before, after;
} ddprt_divisors;

static inline ddprt_divisors ddprt_divisors_of_mean(int size) {
    int power = 1;
    while (power < size)
        power *= 2;
    return (ddprt_divisors){(float)power, (float)size / (float)power};
}

/* How many times its largest value a result can be. */
static inline int ddprt_call_terms(const ddprt_call *call) {
    bool reduces = call->kind == DDPRT_CALL_ALLREDUCE || call->kind == DDPRT_CALL_REDUCE ||
                   call->kind == DDPRT_CALL_REDUCE_SCATTER;
    return reduces && call->op == DDPRT_SUM ? call->group.size : 1;
}

/* Where the received halves start: on the sent ones, or after them and as well aligned. */
static inline size_t ddprt_call_narrowed_offset(const ddprt_call *call) {
    return ddprt_call_is_in_place(call) ? 0 : (call->sent_count + 127) / 128 * 128;
}

static inline size_t ddprt_call_narrowed_nbytes(const ddprt_call *call) {
    return (ddprt_call_narrowed_offset(call) + call->received_count) * sizeof(uint16_t);
}

/* The same call on 16-bit values, which lie in `halves`. */
static inline ddprt_call ddprt_call_narrowed(const ddprt_call *call, uint16_t *halves) {
    ddprt_call narrowed = *call;
    narrowed.sent = halves;
    narrowed.received = halves + ddprt_call_narrowed_offset(call);
    narrowed.dtype = call->wire;
    narrowed.wire = DDPRT_F32;
    narrowed.finite_count = NULL; /* the values are counted once they are f32 again */
    return narrowed;
}

/* What an allgather or an alltoall receives from each rank, and sends to it. */
static inline void ddprt_call_lay_out(ddprt_span *received, ddprt_span *sent, const ddprt_call *call) {
    size_t element_nbytes = ddprt_dtype_nbytes(call->dtype);
    char *in = (char *)call->received, *out = (char *)call->sent;
    for (int rank = 0; rank < call->group.size; rank++) {
        received[rank] = (ddprt_span){in, call->received_counts[rank] * element_nbytes};
        sent[rank] =
            (ddprt_span){out, (call->sent_counts ? call->sent_counts[rank] : call->sent_count) * element_nbytes};
        in += received[rank].nbytes;
        out += call->sent_counts ? sent[rank].nbytes : 0;
    }
}

/* Up to `most` bytes, from `offset` on, of each rank's share of what is sent. Returns whether there are any. */
static inline bool ddprt_call_slice_shares(ddprt_span *slices, const ddprt_call *call, size_t offset, size_t most) {
    bool any = false;
    char *share = (char *)call->sent;
    for (int rank = 0; rank < call->group.size; rank++) {
        size_t nbytes = call->sent_counts[rank] * ddprt_dtype_nbytes(call->dtype), done = ddprt_least(offset, nbytes);
        slices[rank] = (ddprt_span){share + done, ddprt_least(most, nbytes - done)};
        any = any || done < nbytes;
        share += nbytes;
    }
    return any;
}
