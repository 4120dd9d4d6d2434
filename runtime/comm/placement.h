/* Which of a communicator's ranks share a host. */
#pragma once

#include <ddprt.h>

#include "error.h"

/* Hosts are numbered from 0, in the order of their first ranks. */
typedef struct ddprt_placement {
    int size, host_count;
    int fewest, most; /* ranks on a host */
    int *host_of;     /* for each rank */
    int *ranks;       /* host by host, and in order within each */
    int *starts;      /* where each host begins in `ranks`, and then `size` */
} ddprt_placement;

/* Rank r is on the host that has the id `ids[members[r]]`, or `ids[r]` if `members` is NULL. The result is one block,
 * for `free`. */
DDPRT_EXPORT ddprt_status ddprt_placement_new(ddprt_placement **placement, const int *ids, const int *members,
                                              int size);

static inline int ddprt_placement_ranks_on(const ddprt_placement *placement, int host) {
    return placement->starts[host + 1] - placement->starts[host];
}

/* Whether there is one host, or one rank on each. */
static inline bool ddprt_placement_is_flat(const ddprt_placement *placement) {
    return placement->host_count == 1 || placement->most == 1;
}

/* NULL for a communicator of one rank, and for one whose transport does not say. */
DDPRT_EXPORT const ddprt_placement *ddprt_comm_placement(const ddprt_comm *comm);
