/* A collective on its way through the queue. */
#ifndef DDPRT_WORK_H
#define DDPRT_WORK_H

#include <stdatomic.h>

#include "device/link.h"

enum { DDPRT_SITE_NBYTES = 256, DDPRT_TEXT_NBYTES = 768 };

/* Where in the program a rank is. */
typedef struct {
    int64_t step;
    int bucket;
    char site[DDPRT_SITE_NBYTES];
} ddprt_position;

/* All that is compared across ranks or quoted in a message. It points at nothing, so it can outlive the work. */
typedef struct ddprt_label {
    ddprt_call call; /* only its plain values are valid */
    ddprt_shape sent_shape, received_shape;
    const char *device;
    uint64_t details; /* a hash of the whole subject, and of the counts that all ranks must agree on */
    char subject[128];
    bool is_overhead;
    ddprt_position position;
} ddprt_label;

struct ddprt_work {
    ddprt_call call;
    ddprt_label label;
    const ddprt_transport *transport;     /* chosen when it starts */
    ddprt_device *device;                 /* whose link the call has, if any */
    ddprt_mark *ready;                    /* the end of the caller's lane at the time of the call */
    ddprt_tensor *sent, *received, *flag; /* views, held until it is waited for or reaped */
    int color, key;                       /* of a split, whose result goes to `part` */
    ddprt_comm *part;
    size_t finite_count;
    double started; /* when the runner took it */
    bool compared, is_all_computing;
    atomic_bool done;
    bool is_held, is_followed, abandoned; /* followed: a lane waits for its flight */
    struct ddprt_work *next_in_queue, *next_held;
    size_t counts[]; /* what the call's lists point into */
};

static inline uint64_t ddprt_call_payload_nbytes(const ddprt_call *call) {
    return call->sent_count * ddprt_dtype_nbytes(call->sent_dtype == DDPRT_F32 ? call->wire : call->sent_dtype);
}

uint64_t ddprt_hash_in(uint64_t hash, uint64_t value);
void ddprt_label_describe(char text[DDPRT_TEXT_NBYTES], const ddprt_label *label);
void ddprt_label_end_job_unless_ok(ddprt_status status, const ddprt_label *label);
void ddprt_position_describe(char *text, size_t nbytes, const ddprt_position *position);

/* Compares the call across ranks and passes the flag round, then starts it. It does not return from a mismatch. */
ddprt_status ddprt_work_start(ddprt_work *work);

#endif
