/* The collectives that the MPI module and a host's messages have in common. A transport gives them a ddprt_network,
 * which only moves bytes.
 *
 * Between hosts they go in three steps: within each host, across the hosts, and within each again. So a value crosses
 * to a host once, however many ranks are there. */
#pragma once

#include "call.h"
#include "comm/placement.h"
#include "cpu/cpu.h"

/* Some of a communicator's ranks, this one among them. */
typedef struct {
    const int *ranks;
    int size, index;
    bool is_across; /* it has the same-numbered rank of every host; on one host, it has all ranks */
} ddprt_team;

typedef enum {
    DDPRT_PAIRWISE,   /* only the ranks that send or receive take part */
    DDPRT_ALL_TO_ALL, /* the whole team takes part */
    DDPRT_ALL_GATHER  /* so it does, and each rank sends everyone its own block of `received` */
} ddprt_pattern;

/* Sends sent[i] to each other member i of a team, and receives received[i] from it. */
typedef struct {
    const ddprt_team *team;
    ddprt_pattern pattern;
    const ddprt_span *received, *sent;
    size_t longest; /* no span is longer. Unless it is pairwise, all members give the same */
} ddprt_exchange;

/* Each exchange that is under way has a slot. One in the first slot is waited for at once. The rounds of a long
 * exchange have the next slots. A reduction's rounds have two each of their own, since it makes such exchanges
 * meanwhile. */
enum {
    DDPRT_MOST_LAG = 4,
    DDPRT_FIRST_REDUCTION_SLOT = 1 + (DDPRT_MOST_LAG + 1),
    DDPRT_EXCHANGE_SLOTS = DDPRT_FIRST_REDUCTION_SLOT + 2 * (DDPRT_MOST_LAG + 1)
};

/* The first `count` ranks of a host each own one span, which every rank there has a copy of. */
typedef struct {
    const ddprt_span *spans;
    int count;
} ddprt_pieces;

typedef struct {
    /* It copies the lists. The exchanges with any one peer are waited for in the order that they started in. */
    ddprt_status (*start)(const ddprt_call *call, int slot, const ddprt_exchange *exchange);
    ddprt_status (*wait)(const ddprt_call *call, int slot);

    /* These three are optional. This one is for a team that is across. */
    ddprt_status (*broadcast)(const ddprt_call *call, ddprt_span all, int root);
    /* Through shared memory, a piece's owner gets the ddprt_call_combine of all copies; or all get the owner's. Either
     * may leave `done` false on the whole host. */
    ddprt_status (*combine_on_host)(bool *done, const ddprt_call *call, ddprt_pieces pieces, double divisor);
    ddprt_status (*share_on_host)(bool *done, const ddprt_call *call, ddprt_pieces pieces);

    size_t round_nbytes; /* a large collective goes by in rounds of about this much */
    int lag;             /* how many later rounds start before one is waited for, which keeps a link busy */
} ddprt_network;

/* Carries out any collective but a split, and blocks. */
DDPRT_EXPORT ddprt_status ddprt_network_run(const ddprt_network *network, const ddprt_call *call);

/* Reduces by the call's dtype and operation. A mean is the sum divided by `divisor`. */
static inline void ddprt_call_combine(const ddprt_call *call, void *result, const void *const *sources,
                                      int source_count, double divisor, size_t nbytes) {
    size_t count = nbytes / ddprt_dtype_nbytes(call->dtype);
    if (call->op == DDPRT_MEAN)
        ddprt_cpu.divide_sum(result, sources, source_count, call->dtype, divisor, count);
    else
        ddprt_cpu.combine(result, sources, source_count, call->dtype, call->op, count);
}

/* Checks a final part of the result for inf and NaN while it is in cache, which spares the step a pass over memory.
 * Each part may be given only once. */
static inline void ddprt_call_note_result(const ddprt_call *call, const void *part, size_t count) {
    if (call->finite_count && call->dtype == DDPRT_F32 && ddprt_cpu.all_finite(part, count))
        *call->finite_count += count;
}
