/* After a failed check, the ranks exchange descriptions of their calls, so that each has the whole message. */
#include <inttypes.h>
#include <stdio.h>

#include "comm/comm.h"

enum { MOST_CALLS = 3 };

typedef struct {
    uint64_t signature;
    int64_t host_collectives;
    bool is_for_host;
    char text[DDPRT_TEXT_NBYTES];
} description;

/* Names each different call with the first rank that made it. */
static ddprt_status fail(ddprt_work *work) {
    const description *all = work->scratch;
    ddprt_set_error(DDPRT_MISMATCH);
    for (int rank = 0, named = 0; rank < work->call.group.size && named < MOST_CALLS; rank++) {
        int first = 0;
        while (all[first].signature != all[rank].signature)
            first++;
        if (first < rank)
            continue;
        ddprt_set_error("%s\n  rank %d: is at %.*s", ddprt_last_error(), rank, DDPRT_TEXT_NBYTES, all[rank].text);
        named++;
        if (all[rank].is_for_host && all[0].is_for_host && all[rank].host_collectives != all[0].host_collectives)
            ddprt_set_error("%s\n  The script has made %" PRId64 " NCCL collectives of its own on rank %d, but %" PRId64
                            " on rank 0. With collectives in backward, as in SyncBatchNorm, every rank must use the "
                            "same parameters",
                            ddprt_last_error(), all[rank].host_collectives, rank, all[0].host_collectives);
    }
    return DDPRT_ECOMM;
}

ddprt_status ddprt_stage_explain_mismatch(ddprt_work *work) {
    work->root->has_mismatch = true;
    if (work->root->job.on_mismatch)
        work->root->job.on_mismatch();
    description mine = {.signature = ddprt_label_signature(&work->label),
                        .host_collectives = work->label.host_collectives,
                        .is_for_host = work->is_for_host};
    ddprt_label_describe(mine.text, &work->label);
    return ddprt_work_gather(work, &mine, sizeof mine, fail);
}
