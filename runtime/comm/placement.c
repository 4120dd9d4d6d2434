#include "comm/placement.h"

#include <stdlib.h>

#include "comm/comm.h"

static void number_hosts(ddprt_placement *placement, const int *ids, const int *members) {
    int *known = placement->ranks; /* not in use yet */
    for (int rank = 0; rank < placement->size; rank++) {
        int id = ids[members ? members[rank] : rank], host = 0;
        while (host < placement->host_count && known[host] != id)
            host++;
        if (host == placement->host_count)
            known[placement->host_count++] = id;
        placement->host_of[rank] = host;
    }
}

/* A counting sort. */
static void sort_by_host(ddprt_placement *placement) {
    int *starts = placement->starts;
    for (int rank = 0; rank < placement->size; rank++)
        starts[placement->host_of[rank]]++;
    for (int host = 0; host < placement->host_count; host++) {
        placement->fewest = starts[host] < placement->fewest ? starts[host] : placement->fewest;
        placement->most = starts[host] > placement->most ? starts[host] : placement->most;
        starts[host] += host ? starts[host - 1] : 0;
    }
    starts[placement->host_count] = placement->size;
    for (int rank = placement->size - 1; rank >= 0; rank--)
        placement->ranks[--starts[placement->host_of[rank]]] = rank;
}

ddprt_status ddprt_placement_new(ddprt_placement **placement, const int *ids, const int *members, int size) {
    ddprt_placement *made = *placement = calloc(1, sizeof *made + (3 * (size_t)size + 1) * sizeof(int));
    DDPRT_TRY(ddprt_expect_memory(made));
    *made = (ddprt_placement){.size = size, .fewest = size, .host_of = (int *)(made + 1)};
    made->ranks = made->host_of + size;
    made->starts = made->ranks + size;
    number_hosts(made, ids, members);
    sort_by_host(made);
    return DDPRT_OK;
}

const ddprt_placement *ddprt_comm_placement(const ddprt_comm *comm) {
    return comm->group.size > 1 && comm->root->placement_of ? comm->root->placement_of(comm->group.context) : NULL;
}
