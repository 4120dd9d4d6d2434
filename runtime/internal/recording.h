/* For the bindings: a step's collectives, the waits for them, and the computing between those, which `--network` times
 * again. All calls come from the program's thread. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

typedef struct ddprt_recording ddprt_recording;

typedef enum {
    DDPRT_RECORDED_START,   /* of a collective */
    DDPRT_RECORDED_WAIT,    /* for one, which holds up the thread */
    DDPRT_RECORDED_SUSPEND, /* a hook's wait, which lets backward go on */
    DDPRT_RECORDED_BUCKET,  /* backward has filled one, and its hook begins */
    DDPRT_RECORDED_JOIN,    /* the program waits for the hooks */
    DDPRT_RECORDED_END      /* of the step */
} ddprt_recorded_kind;

/* What is the same in steps that do the same. It has no padding, so that such steps have equal bytes. */
typedef struct {
    const ddprt_comm *comm;
    int64_t number; /* a bucket's, or a collective's: the step's first is 1, and those of earlier steps are lower */
    ddprt_recorded_kind kind;
    ddprt_dtype wire;
    bool is_in_hook, is_checked, is_on_device, suits_nccl;
    char call[20];    /* "allreduce", "send" and so on */
    char purpose[48]; /* empty unless it is the runtime's own */
} ddprt_recorded;

typedef struct {
    double hook_seconds, program_seconds; /* of computing, since the event before */
    double sent_nbytes, received_nbytes;
} ddprt_recorded_amounts;

ddprt_status ddprt_recording_new(ddprt_recording **recording);
void ddprt_recording_free(ddprt_recording *recording);
/* From now on, the time and the collectives of this root and its splits go to `recording`, or with NULL nowhere. A
 * wait for a collective always goes where its start went. */
void ddprt_comm_record(ddprt_comm *root, ddprt_recording *recording);
bool ddprt_comm_is_recording(const ddprt_comm *root, const ddprt_recording *recording);

/* Says whether the hooks' coroutine is running. */
void ddprt_recording_set_in_hooks(ddprt_recording *recording, bool is_in_hooks);
/* How long the program has computed in all, outside the hooks. */
double ddprt_recording_program_seconds(ddprt_recording *recording);
/* Corrects that, with negative seconds, for waiting that it has counted. */
void ddprt_recording_add_seconds(ddprt_recording *recording, double seconds);
/* A hook's events follow its bucket's, wherever backward has got to. So their order does not depend on timing. */
void ddprt_recording_begin_hook(ddprt_recording *recording, int bucket, double program_seconds_when_ready);
void ddprt_recording_join(ddprt_recording *recording);
/* Comes before a wait that would suspend a hook. */
void ddprt_work_record_suspension(ddprt_work *work);
/* Gives the step's events, which last until the recording's next. */
ddprt_status ddprt_recording_end_step(const ddprt_recorded **events, const ddprt_recorded_amounts **amounts, int *count,
                                      ddprt_recording *recording);

#pragma GCC visibility pop
