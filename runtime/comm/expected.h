/* Which collective of device memory comes next on a communicator, going by the last step.
 *
 * Unlike NCCL calls may hang or write out of bounds, so one must never meet another. Yet an expected call need not wait
 * for the ranks to compare it. Ranks that have made the same calls expect the same one, so all that launch early launch
 * that call. A rank at any other waits for the comparison, which fails and ends the job. The others' call then never
 * ends, and nor does what their streams hold after it, such as the optimizer. */
#pragma once

#include "comm/label.h"

enum { DDPRT_EXPECTED_COUNT = 1024 }; /* calls past this many in a step share places, and so wait more often */

typedef struct {
    int64_t step; /* of the last call */
    size_t count; /* of the calls so far in that step */
    /* The signature of the call that last came after each count of calls, with its step as a difference. */
    uint64_t signatures[DDPRT_EXPECTED_COUNT];
} ddprt_expected;

/* Records a call, and returns whether it was the expected one. Calls outside a run never are. */
static inline bool ddprt_expected_note(ddprt_expected *expected, const ddprt_label *label) {
    if (!label->step)
        return false;
    ddprt_label relative = *label;
    relative.step -= expected->step;
    uint64_t *place = &expected->signatures[expected->count % DDPRT_EXPECTED_COUNT], last = *place;
    *place = ddprt_label_signature(&relative);
    expected->count = relative.step ? 1 : expected->count + 1;
    expected->step = label->step;
    return *place == last;
}
