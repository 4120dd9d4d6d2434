/* After a failed check, the ranks exchange descriptions of their calls, so that each has the whole message. */
#include <stdio.h>

#include "comm/comm.h"

enum { MOST_CALLS = 3 };

typedef struct {
    uint64_t signature;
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
    }
    return DDPRT_ECOMM;
}

ddprt_status ddprt_stage_explain_mismatch(ddprt_work *work) {
    if (work->root->job.on_mismatch)
        work->root->job.on_mismatch();
    description mine = {.signature = ddprt_label_signature(&work->label)};
    ddprt_label_describe(mine.text, &work->label);
    return ddprt_work_gather(work, &mine, sizeof mine, fail);
}
