/* Collectives of device memory by way of the host: down into pinned memory, across by MPI, and up again. */
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/queue.h"
#include "device/allocator.h"

typedef struct {
    ddprt_call on_host;
    ddprt_block *sent, *received; /* the same block if the call is in place */
    ddprt_mark *uploaded;
} passage;

/* Only the queue's runner comes here. A block goes back when the device has finished with it. */
static ddprt_allocator pinned;

static ddprt_status take_pinned(ddprt_block **block, const ddprt_link *link, size_t nbytes) {
    ddprt_backend source = {.is_host = true, .allocate = link->allocate_pinned, .free = link->free_pinned};
    return ddprt_allocator_take(block, &pinned, &source, 0, nbytes);
}

static ddprt_status copy_and_wait(const ddprt_link *link, void *dst, const void *src, size_t nbytes) {
    ddprt_mark *end;
    if (nbytes)
        DDPRT_TRY(link->copy(dst, src, nbytes));
    DDPRT_TRY(link->mark(&end, NULL));
    bool reached = false;
    ddprt_status status;
    for (double since = 0; (status = link->is_reached(&reached, end)) == DDPRT_OK && !reached;)
        ddprt_queue_pause(&since);
    link->forget(end);
    return status;
}

static ddprt_status copy_flag(const ddprt_link *link, int32_t *on_host, int32_t *on_device, bool is_upward) {
    ddprt_block *block;
    DDPRT_TRY(take_pinned(&block, link, sizeof *on_host));
    int32_t *staged = block->data;
    *staged = *on_host;
    DDPRT_TRY(copy_and_wait(link, is_upward ? on_device : staged, is_upward ? staged : on_device, sizeof *staged));
    *on_host = *staged;
    ddprt_allocator_give(&pinned, block);
    return DDPRT_OK;
}

ddprt_status ddprt_staged_read_flag(int32_t *value, const ddprt_link *link, int32_t *flag) {
    *value = 0;
    return copy_flag(link, value, flag, false);
}

ddprt_status ddprt_staged_raise_flag(const ddprt_link *link, int32_t *flag) {
    return copy_flag(link, &(int32_t){1}, flag, true);
}

static ddprt_status start(ddprt_call *call) {
    passage *way = call->progress = calloc(1, sizeof *way);
    if (!way)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    size_t sent_nbytes = ddprt_call_sent_nbytes(call);
    DDPRT_TRY(take_pinned(&way->sent, call->link, sent_nbytes));
    way->received = way->sent;
    if (!ddprt_call_is_in_place(call))
        DDPRT_TRY(take_pinned(&way->received, call->link, ddprt_call_received_nbytes(call)));
    way->on_host = *call;
    way->on_host.sent = way->sent->data;
    way->on_host.received = way->received->data;
    /* This waits for no other rank, and keeps a send in its place among the sends of host memory. */
    if (sent_nbytes && ddprt_call_sends(call, call->comm->rank))
        DDPRT_TRY(copy_and_wait(call->link, way->sent->data, call->sent, sent_nbytes));
    return ddprt_mpi_transport.start(&way->on_host);
}

static ddprt_status upload(passage *way, const ddprt_call *call) {
    if (ddprt_call_receives(call, call->comm->rank) && call->received_count)
        DDPRT_TRY(call->link->copy(call->received, way->received->data, ddprt_call_received_nbytes(call)));
    return call->link->mark(&way->uploaded, NULL);
}

static ddprt_status poll(bool *done, ddprt_call *call) {
    passage *way = call->progress;
    if (!way->uploaded) {
        DDPRT_TRY(ddprt_mpi_transport.poll(done, &way->on_host));
        if (!*done)
            return DDPRT_OK;
        DDPRT_TRY(upload(way, call));
    }
    DDPRT_TRY(call->link->is_reached(done, way->uploaded));
    if (!*done)
        return DDPRT_OK;
    call->link->forget(way->uploaded);
    if (way->received != way->sent)
        ddprt_allocator_give(&pinned, way->received);
    ddprt_allocator_give(&pinned, way->sent);
    free(way);
    return DDPRT_OK;
}

const ddprt_transport ddprt_staged_transport = {.start = start, .poll = poll};
