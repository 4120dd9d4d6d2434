/* Collectives through NCCL, and the ranks' choice, once for each communicator, between that and staging. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "comm/pending.h"
#include "comm/queue.h"
#include "tensor/deferred_check.h"

/* NCCL tells GPUs apart by their place on the bus, so it takes the instances of a partitioned one for the same. */
static bool share_gpu(const ddprt_device_info *all, const ddprt_placement *placement, int a, int b) {
    bool share_host = placement && placement->host_of[a] == placement->host_of[b];
    return memcmp(all[a].device_id, all[b].device_id, sizeof all->device_id) == 0 ||
           (share_host && memcmp(all[a].bus_id, all[b].bus_id, sizeof all->bus_id) == 0);
}

/* Leaves `reason` empty if NCCL can be used. Every rank sees the same list, and so finds the same reason. */
static void find_obstacle(char *reason, size_t nbytes, const ddprt_device_info *all, const ddprt_comm *comm) {
    const ddprt_placement *placement = ddprt_comm_placement(comm);
    int size = comm->group.size;
    for (int rank = 0; rank < size && !*reason; rank++)
        if (*all[rank].obstacle)
            snprintf(reason, nbytes, "on rank %d, %s", rank, all[rank].obstacle);
    for (int a = 0; a < size && !*reason; a++)
        for (int b = a + 1; b < size && !*reason; b++)
            if (share_gpu(all, placement, a, b) && !(all[a].may_share_device && all[b].may_share_device))
                snprintf(reason, nbytes, "ranks %d and %d share a GPU", a, b);
}

static ddprt_status connect_peers(ddprt_work *work) {
    ddprt_comm *comm = work->call.comm;
    DDPRT_TRY(work->stream->connect(&comm->peers, work->scratch, &comm->group, ddprt_comm_placement(comm)));
    work->root->job.on_device_use();
    comm->route = DDPRT_ROUTE_NCCL;
    return ddprt_stage_move(work);
}

/* The id replaces the devices' descriptions in the scratch. */
static ddprt_status share_unique_id(ddprt_work *work) {
    ddprt_unique_id *id = work->scratch;
    if (work->call.group.rank == 0)
        DDPRT_TRY(work->stream->get_unique_id(id));
    ddprt_call call = {.kind = DDPRT_CALL_BROADCAST,
                       .dtype = DDPRT_U8,
                       .sent = id,
                       .received = id,
                       .sent_count = sizeof *id,
                       .received_count = sizeof *id};
    DDPRT_TRY(ddprt_work_start_call(work, DDPRT_SLOT_DATA, call));
    return ddprt_work_after(work, DDPRT_SLOT_DATA, connect_peers);
}

static ddprt_status choose(ddprt_work *work) {
    const ddprt_device_info *all = work->scratch;
    char reason[sizeof all->obstacle + 32] = "";
    find_obstacle(reason, sizeof reason, all, work->call.comm);
    if (!*reason)
        return share_unique_id(work);
    if (work->call.group.rank == 0 && !work->root->has_noted_staging)
        fprintf(stderr, "ddprt: note: CUDA tensors go through host memory and MPI, which is slower than NCCL: %s\n",
                reason);
    work->root->has_noted_staging = true;
    work->call.comm->route = DDPRT_ROUTE_STAGED;
    return ddprt_stage_move(work);
}

ddprt_status ddprt_stage_choose_route(ddprt_work *work) {
    ddprt_device_info mine;
    DDPRT_TRY(work->stream->get_info(&mine));
    return ddprt_work_gather(work, &mine, sizeof mine, choose);
}

void ddprt_comm_use_gpu_group(ddprt_comm *root, const ddprt_gpu_group *group) {
    root->root->gpu_group = group;
}

/* A rank that failed between the check and the launch would leave the others' GPUs waiting. So memory is taken now. */
static ddprt_status prepare_for_host(ddprt_work *work) {
    ddprt_comm *comm = work->call.comm;
    if (!comm->peers) {
        DDPRT_TRY(work->stream->adopt(&comm->peers, work->root->gpu_group, ddprt_comm_members(comm), &comm->group,
                                      ddprt_comm_placement(comm)));
        comm->free_peers = work->stream->free_adopted;
        comm->route = DDPRT_ROUTE_NCCL;
    }
    work->is_checked = work->is_for_host = true;
    return work->stream->reserve(comm->peers, &work->call);
}

/* NCCL connects when it first needs an algorithm or a peer, which goes by the call's kind and size. */
static bool may_connect(const ddprt_work *work) {
    const ddprt_call *call = &work->call;
    int magnitude = 63 - __builtin_clzll((call->sent_count + call->received_count) | 1);
    int sort = call->kind == DDPRT_CALL_SENDRECV ? work->label.to : magnitude + 32 * ddprt_call_suits_nccl(call);
    uint64_t *seen = &call->comm->connected[call->kind], before = *seen;
    *seen |= 1ULL << sort % 64;
    return *seen != before;
}

/* NCCL's memory and the scratch do not come from the allocator, whose idle blocks must then make room. */
ddprt_status ddprt_work_prepare_for_nccl(ddprt_work *work) {
    ddprt_comm *comm = work->call.comm;
    ddprt_device *device = work->device;
    if (work->root->gpu_group)
        return prepare_for_host(work);
    if (!work->root->job.uses_nccl || comm->route == DDPRT_ROUTE_STAGED)
        return DDPRT_OK;
    if (may_connect(work) && work->stream->is_short_of_memory())
        ddprt_allocator_trim(&device->allocator, &device->backend);
    if (comm->route != DDPRT_ROUTE_NCCL || work->stream->reserve(comm->peers, &work->call) == DDPRT_OK)
        return DDPRT_OK;
    ddprt_allocator_trim(&device->allocator, &device->backend);
    return work->stream->reserve(comm->peers, &work->call);
}

static bool has_nccl_collectives(const ddprt_comm *comm) {
    return comm->root->gpu_group ? !ddprt_comm_members(comm)
                                 : comm->root->job.uses_nccl && comm->route != DDPRT_ROUTE_STAGED;
}

ddprt_status ddprt_divide_for_mean(bool *is_divided, const ddprt_call *call, const ddprt_tensor *values) {
    const ddprt_comm *comm = call->comm;
    *is_divided = false;
    if (call->kind != DDPRT_CALL_ALLREDUCE || call->op != DDPRT_MEAN || comm->route != DDPRT_ROUTE_NCCL ||
        !has_nccl_collectives(comm))
        return DDPRT_OK;
    return ddprt_divide_in_deferred_check(is_divided, values, ddprt_divisors_of_mean(comm->group.size).before);
}

/* NCCL's own sums and gathers are counted as rings, which leave each host once. It may choose a tree instead. */
double ddprt_work_crossings_over_nccl(const ddprt_work *work, const ddprt_placement *placement) {
    const ddprt_call *call = &work->call;
    double hosts = placement->host_count, size = call->group.size, round_ring = hosts * (size - 1) / size;
    bool is_over_nccl = work->label.device && (work->is_for_host || has_nccl_collectives(call->comm));
    if (is_over_nccl && call->kind == DDPRT_CALL_REDUCE) /* the slices that are not on the root's host cross again */
        return hosts - 1 + (hosts - 1) / hosts;
    if (!is_over_nccl || !has_nccl_collectives(call->comm))
        return 0;
    return ddprt_call_suits_nccl(call) ? 2 * round_ring : call->kind == DDPRT_CALL_ALLGATHER ? round_ring : 0;
}

static ddprt_status launch(ddprt_work *work) {
    ddprt_call call = work->call;
    call.op = work->is_divided ? DDPRT_SUM : call.op;
    int32_t *flag = work->is_flag_with_nccl ? (int32_t *)work->flag->data : NULL;
    DDPRT_TRY(work->stream->launch(call.comm->peers, &call, flag));
    return ddprt_pending_begin(work);
}

ddprt_status ddprt_work_launch_unchecked(ddprt_work *work) {
    work->is_flag_with_nccl = work->flag != NULL;
    DDPRT_TRY(work->stream->wait_event(work->ready));
    return launch(work);
}

/* NCCL may block until the other ranks have come. Without the check, one of them may still be sending to this rank. */
ddprt_status ddprt_stage_launch_nccl(ddprt_work *work) {
    DDPRT_TRY(work->is_checked ? launch(work) : ddprt_queue_run_blocking(work, launch));
    return ddprt_stage_finish(work);
}
