/* A collective on its way through the queue. It runs as a chain of stages, so that nothing has to block: each stage
 * starts transport calls or device copies, and names the stage that runs when those are done. work.c has the chain. */
#pragma once

#include <stdatomic.h>

#include "comm/label.h"
#include "comm/placement.h"
#include "device/comm_stream.h"
#include "tensor/tensor.h"

typedef ddprt_status ddprt_stage(ddprt_work *work);

/* The transport calls that one work can have under way. A sendrecv has no check, and uses all of them: see sendrecv.h.
 */
enum { DDPRT_SLOT_CHECK, DDPRT_SLOT_DATA, DDPRT_SLOT_COUNT = 9 };

struct ddprt_work {
    struct ddprt_root *root;
    ddprt_call call; /* staging points it to pinned memory */
    ddprt_label label;
    bool is_checked;
    bool is_for_host;                /* it goes through a host's NCCL communicator */
    bool is_divided;                 /* it is a mean whose divisions share other passes, so that a sum is left */
    bool is_check;                   /* it is only the check of a collective that has been launched */
    ddprt_device *device;            /* NULL unless the tensors or the flag are in device memory */
    const ddprt_comm_stream *stream; /* that device's */
    ddprt_comm *split;

    /* The runner writes these, until it sets `done`. */
    ddprt_stage *next_stage;
    ddprt_call slots[DDPRT_SLOT_COUNT];
    unsigned running, needed; /* a bit for each slot: its call is under way; the next stage waits for it */
    ddprt_event *ready;       /* the end of the caller's stream at the time of the call */
    ddprt_event *event;       /* the next stage waits for it */
    /* If set, the next stage waits for this too, which runs at each poll. */
    ddprt_status (*until)(bool *is_over, ddprt_work *work);
    bool lets_later_start, is_flag_with_nccl;
    atomic_bool has_left_nccl; /* of a sendrecv: it will give NCCL nothing more */
    int64_t check[3];          /* the signature, its complement and the flag */
    struct {
        ddprt_block *sent, *received, *flag;
    } pinned;
    struct {
        ddprt_call call;
        size_t first;
        int32_t largest;
        float scale;
    } round;       /* of a call that travels in 16 bits */
    void *scratch; /* freed when the work is done */
    size_t finite_count;
    double started;
    struct ddprt_pending *pending; /* set if the device has yet to finish it */
    ddprt_work *next_in_queue;
    ddprt_status status;
    atomic_bool done;

    /* The program's thread owns these. */
    ddprt_tensor *sent, *received, *flag; /* views, held until the work no longer needs them */
    ddprt_hold holds[3];
    bool is_held, is_waited_for, is_abandoned;
    ddprt_work *next_held;
    struct ddprt_recording *recording; /* which has its start, and no wait for it yet */
    int64_t recorded_number;

    size_t counts[]; /* what the call's lists point into */
};

/* Whether it is of device memory, and of a kind that NCCL can get: any but a lone send or recv. */
static inline bool ddprt_work_may_use_nccl(const ddprt_work *work) {
    const ddprt_tensor *data = work->sent ? work->sent : work->received;
    return data && data->device == work->device &&
           (work->call.kind != DDPRT_CALL_SENDRECV || (work->sent && work->received));
}

/* Takes what NCCL will need for such work. It runs on the program's thread, before the work is queued. */
ddprt_status ddprt_work_prepare_for_nccl(ddprt_work *work);
/* If the call is a mean for NCCL, and a check of `values` waits, makes that check and the mean's first division. */
ddprt_status ddprt_divide_for_mean(bool *is_divided, const ddprt_call *call, const ddprt_tensor *values);
/* The bytes of all of a collective of device memory that leave their hosts, as a multiple of its payload. It is 0 if
 * NCCL sends no more than the host's transport would. */
double ddprt_work_crossings_over_nccl(const ddprt_work *work, const ddprt_placement *placement);
/* Launches a collective, on any thread, with no check. */
ddprt_status ddprt_work_launch_unchecked(ddprt_work *work);
/* Runs all the stages that can run now. */
ddprt_status ddprt_work_advance(bool *done, ddprt_work *work);
/* Releases what the stages took, whether or not they all ran. */
void ddprt_work_clean_up(ddprt_work *work);
/* Adds a collective that ends now to the timeline. Any thread may call it. */
void ddprt_timeline_add_work(const ddprt_work *work);

/* ---- For stages ---- */

/* Gives a copy of `call` to the transport, on the work's communicator. */
ddprt_status ddprt_work_start_call(ddprt_work *work, int slot, ddprt_call call);
/* Runs `next` when the call in `slot` is done. */
ddprt_status ddprt_work_after(ddprt_work *work, int slot, ddprt_stage *next);
/* After the check: whether all ranks are at the same call. */
bool ddprt_work_has_matched(const ddprt_work *work);
/* Starts an allgather of `nbytes` from each rank, into the scratch. */
ddprt_status ddprt_work_gather(ddprt_work *work, const void *mine, size_t nbytes, ddprt_stage *next);

ddprt_stage ddprt_stage_begin, ddprt_stage_explain_mismatch, ddprt_stage_choose_route, ddprt_stage_move,
    ddprt_stage_only_check, ddprt_stage_copy_to_host, ddprt_stage_offer_nccl, ddprt_stage_launch_nccl,
    ddprt_stage_narrowed, ddprt_stage_sendrecv, ddprt_stage_finish;
