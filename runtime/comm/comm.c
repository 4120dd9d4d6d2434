#include "comm/comm.h"

#include <stdlib.h>

#include "comm/queue.h"
#include "comm/recording.h"

ddprt_status ddprt_comm_new(ddprt_comm **comm, const ddprt_transport *transport, void *context, int rank, int size) {
    if (rank < 0 || rank >= size)
        return ddprt_fail(DDPRT_EINVAL, "a communicator of %d ranks has no rank %d", size, rank);
    if (!transport->start || !transport->poll)
        return ddprt_fail(DDPRT_EINVAL, "a transport needs the entries start and poll");
    ddprt_device *cpu; /* its kernels convert and reduce */
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    ddprt_root *root = calloc(1, sizeof *root);
    DDPRT_TRY(ddprt_expect_memory(root));
    root->comm = (ddprt_comm){.root = root, .group = {context, rank, size}};
    root->transport = *transport;
    root->timeout = 300;
    root->references = 1;
    ddprt_status status = ddprt_queue_open(root);
    if (status == DDPRT_OK)
        *comm = &root->comm;
    else
        free(root);
    return status;
}

void ddprt_root_release(ddprt_root *root) {
    if (--root->references == 0)
        free(root);
}

void ddprt_comm_free(ddprt_comm *comm) {
    if (!comm || comm != &comm->root->comm)
        return;
    ddprt_root *root = comm->root;
    ddprt_comm_record(comm, NULL);
    ddprt_queue_close(root);
    for (ddprt_comm *other = root->others, *next; other; other = next) {
        next = other->next;
        if (root->transport.free && other->group.context && !other->plain)
            root->transport.free(other->group.context);
        if (other->free_peers)
            other->free_peers(other->peers);
        free(other);
    }
    if (comm->free_peers)
        comm->free_peers(comm->peers);
    if (root->transport.free)
        root->transport.free(root->comm.group.context);
    ddprt_allocator_trim(&root->pinned, &root->pinned_source);
    free(root->halves.data);
    free(root->lists.data);
    free(root->relayed.data);
    free(root->inbox.data);
    ddprt_root_release(root);
}

ddprt_status ddprt_root_add_comm(ddprt_comm **comm, ddprt_root *root) {
    *comm = malloc(sizeof **comm);
    DDPRT_TRY(ddprt_expect_memory(*comm));
    **comm = (ddprt_comm){.root = root, .group.size = 1, .next = root->others};
    root->others = *comm;
    return DDPRT_OK;
}

ddprt_status ddprt_comm_with_wire(ddprt_comm **narrowed, ddprt_comm *comm, ddprt_dtype wire) {
    if ((unsigned)wire > DDPRT_BF16)
        return ddprt_fail(DDPRT_EINVAL, "f32 can travel as f32, f16 or bf16, not as %s", ddprt_dtype_name(wire));
    ddprt_comm *plain = comm->plain ? comm->plain : comm, **kept = &plain->with_wire[wire];
    if (wire != DDPRT_F32 && !*kept) {
        DDPRT_TRY(ddprt_root_add_comm(kept, comm->root));
        (*kept)->group = plain->group;
        (*kept)->plain = plain;
        (*kept)->wire = wire;
    }
    *narrowed = wire == DDPRT_F32 ? plain : *kept;
    return DDPRT_OK;
}

ddprt_status ddprt_comm_set_timeout(ddprt_comm *comm, double seconds) {
    if (!(seconds > 0))
        return ddprt_fail(DDPRT_EINVAL, "the timeout must be over 0 seconds, not %g", seconds);
    comm->root->timeout = seconds;
    return DDPRT_OK;
}

int ddprt_comm_rank(const ddprt_comm *comm) {
    return comm->group.rank;
}

int ddprt_comm_size(const ddprt_comm *comm) {
    return comm->group.size;
}

const ddprt_traffic *ddprt_comm_traffic(const ddprt_comm *comm) {
    return &comm->root->traffic;
}

ddprt_status ddprt_transport_error(const char *message) {
    return ddprt_fail(DDPRT_ECOMM, "%s", message);
}
