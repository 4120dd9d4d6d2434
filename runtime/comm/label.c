/* The words for a call in messages. */
#include <inttypes.h>
#include <stdio.h>

#include "comm/work.h"
#include "error.h"
#include "tensor/tensor.h"

void ddprt_position_describe(char *text, size_t nbytes, const ddprt_position *position) {
    if (position->bucket)
        snprintf(text, nbytes, " (step %" PRId64 ", bucket %d)", position->step, position->bucket);
    else if (position->step)
        snprintf(text, nbytes, " (step %" PRId64 ")", position->step);
    else
        text[0] = '\0';
}

static const char *name_of(ddprt_dtype dtype, ddprt_dtype wire) {
    if (dtype != DDPRT_F32 || wire == DDPRT_F32)
        return ddprt_dtype_name(dtype);
    return wire == DDPRT_F16 ? "f32 as f16" : "f32 as bf16";
}

/* "100", or "[4, 25]" */
static ddprt_shape_text describe_size(const ddprt_shape *shape) {
    ddprt_shape_text size = ddprt_shape_describe(shape);
    if (shape->ndim == 1)
        snprintf(size.text, sizeof size.text, "%" PRId64, shape->sizes[0]);
    return size;
}

static void describe_call(char *text, size_t nbytes, const ddprt_label *label) {
    const ddprt_call *call = &label->call;
    static const char *const reductions[] = {"sum", "mean", "product", "min", "max"};
    const char *op = reductions[call->op], *dtype = name_of(call->sent_dtype, call->wire);
    ddprt_shape_text size = describe_size(&label->sent_shape);
    switch (call->kind) {
    case DDPRT_CALL_BARRIER: snprintf(text, nbytes, "barrier"); break;
    case DDPRT_CALL_ALLREDUCE: snprintf(text, nbytes, "allreduce (%s) of %s %s", op, size.text, dtype); break;
    case DDPRT_CALL_REDUCE:
        snprintf(text, nbytes, "reduce (%s) of %s %s to rank %d", op, size.text, dtype, call->root);
        break;
    case DDPRT_CALL_BROADCAST:
        snprintf(text, nbytes, "broadcast of %s %s from rank %d", size.text, dtype, call->root);
        break;
    case DDPRT_CALL_ALLGATHER: snprintf(text, nbytes, "allgather of %s %s", size.text, dtype); break;
    case DDPRT_CALL_REDUCE_SCATTER: snprintf(text, nbytes, "reduce_scatter (%s) of %s %s", op, size.text, dtype); break;
    case DDPRT_CALL_ALLTOALL: snprintf(text, nbytes, "alltoall of %s %s", size.text, dtype); break;
    case DDPRT_CALL_SPLIT: snprintf(text, nbytes, "the making of a group"); break;
    case DDPRT_CALL_LEAVE: snprintf(text, nbytes, "the end of the program"); break;
    case DDPRT_CALL_SENDRECV: {
        size_t used = call->to == DDPRT_NO_RANK
                          ? 0
                          : snprintf(text, nbytes, "send of %s %s to rank %d", size.text, dtype, call->to);
        if (call->from != DDPRT_NO_RANK && used < nbytes)
            snprintf(text + used, nbytes - used, "%srecv of %s %s from rank %d", used ? " and " : "",
                     describe_size(&label->received_shape).text, name_of(call->received_dtype, call->wire), call->from);
    }
    }
}

void ddprt_label_describe(char text[DDPRT_TEXT_NBYTES], const ddprt_label *label) {
    char call[288], when[64];
    describe_call(call, sizeof call, label);
    ddprt_position_describe(when, sizeof when, &label->position);
    const char *site = label->position.site;
    /* Users know a call that has a subject by that, and not by the collective that it comes down to. */
    snprintf(text, DDPRT_TEXT_NBYTES, "%s%s%s%s%s%s", *label->subject ? label->subject : call,
             label->device ? " on " : "", label->device ? label->device : "", *site ? " at " : "", site, when);
}

void ddprt_label_end_job_unless_ok(ddprt_status status, const ddprt_label *label) {
    if (status == DDPRT_OK)
        return;
    char call[DDPRT_TEXT_NBYTES];
    ddprt_label_describe(call, label);
    ddprt_set_error("%s: %s", call, ddprt_last_error());
    ddprt_job_abort(ddprt_last_error());
}
