#include "tensor/deferred_division.h"

#include <stdlib.h>

#include "device/comm_stream.h"
#include "internal/training.h"
#include "tensor/operation.h"

typedef struct division {
    ddprt_hold hold;
    float divisor;
    struct division *next;
} division;

static division *waiting;

static void forget(division *made) {
    division **link = &waiting;
    while (*link != made)
        link = &(*link)->next;
    *link = made->next;
    ddprt_hold_end(&made->hold);
    free(made);
}

/* The division belongs to the write that came before it, so it makes no new version. */
static ddprt_status divide(const ddprt_tensor *buffer, float divisor) {
    uint64_t version = buffer->storage->version;
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *values = ddprt_operation_update(&op, buffer, DDPRT_F32);
    if (op.status == DDPRT_OK)
        op.device->backend.comm_stream->divide(values, divisor, buffer->count, op.stream);
    buffer->storage->version = version;
    return ddprt_operation_end(&op);
}

static ddprt_status make(ddprt_work *given) {
    division *due = (division *)given;
    float divisor = due->divisor;
    ddprt_tensor *buffer;
    DDPRT_TRY(ddprt_tensor_share(&buffer, due->hold.view));
    forget(due);
    ddprt_status status = divide(buffer, divisor);
    ddprt_tensor_free(buffer);
    return status;
}

ddprt_status ddprt_defer_division(const ddprt_tensor *buffer, float divisor) {
    division *made = malloc(sizeof *made);
    ddprt_tensor *held;
    if (!made || ddprt_tensor_share(&held, buffer) != DDPRT_OK) {
        free(made);
        return divide(buffer, divisor);
    }
    *made = (division){.divisor = divisor, .next = waiting};
    waiting = made;
    ddprt_hold_begin(&made->hold, held, true, make, (ddprt_work *)made);
    return DDPRT_OK;
}

float ddprt_take_deferred_division(const ddprt_tensor *buffer) {
    for (division *due = waiting; due; due = due->next) {
        float divisor = due->divisor;
        if (ddprt_tensor_is_all_of(buffer, due->hold.view)) {
            forget(due);
            return divisor;
        }
    }
    return 1;
}

void ddprt_drop_deferred_divisions(void) {
    while (waiting)
        forget(waiting);
}
