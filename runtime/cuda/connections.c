/* NCCL's communicators: whether to have them, making them, watching them and ending them. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cuda/combine.h"
#include "peers.h"

/* What NCCL may take for the buffers of new connections, with many channels and peers. */
static const size_t CONNECTING_NBYTES = (size_t)2 << 30;

static bool is_turned_off, is_forced;
static ddprt_stream *comm_stream;
static atomic_bool is_aborted;

/* NCCL allows one thread at a time on a communicator. The list is oldest first, an order that all ranks share. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ddprt_peers *connected;

static ddprt_status read_settings(void) {
    const char *setting = getenv("DDPRT_NCCL");
    if (!setting || !*setting || strcmp(setting, "1") == 0)
        return DDPRT_OK;
    is_turned_off = strcmp(setting, "0") == 0;
    is_forced = strcmp(setting, "force") == 0;
    if (!is_turned_off && !is_forced)
        return ddprt_fail(DDPRT_EINVAL, "DDPRT_NCCL is '%s', but must be 0, 1 or force", setting);
    return DDPRT_OK;
}

static ddprt_status get_info(ddprt_device_info *info) {
    int gpu;
    struct cudaDeviceProp properties;
    DDPRT_TRY(ddprt_cuda_enter());
    DDPRT_CUDA_TRY(cudaGetDevice(&gpu), "identifying the GPU");
    DDPRT_CUDA_TRY(cudaGetDeviceProperties(&properties, gpu), "identifying the GPU");
    *info = (ddprt_device_info){.bus_id = {properties.pciDomainID, properties.pciBusID, properties.pciDeviceID},
                                .may_share_device = is_forced};
    memcpy(info->device_id, properties.uuid.bytes, sizeof info->device_id);
    ddprt_status status = is_turned_off ? ddprt_fail(DDPRT_EDEVICE, "DDPRT_NCCL is 0") : ddprt_nccl_load();
    if (status != DDPRT_OK)
        snprintf(info->obstacle, sizeof info->obstacle, "%s", ddprt_last_error());
    return is_forced ? status : DDPRT_OK;
}

static ddprt_status get_unique_id(ddprt_unique_id *id) {
    return ddprt_nccl_status(ddprt_nccl.GetUniqueId(id), "ncclGetUniqueId");
}

/* The list of `same_numbered` follows the spans. */
static ddprt_status place(ddprt_peers *peers, const ddprt_placement *given) {
    int *list = (int *)(peers->sent + peers->size); /* all zeros, which as ids put the ranks on one host */
    peers->is_on_one_host = !given || given->host_count == 1;
    DDPRT_TRY(
        ddprt_placement_new(&peers->placement, given && given->most > 1 ? given->host_of : list, NULL, peers->size));
    const ddprt_placement *placement = peers->placement;
    int host = placement->host_of[peers->rank];
    peers->host =
        (ddprt_subset){placement->ranks + placement->starts[host], ddprt_placement_ranks_on(placement, host), 0};
    while (peers->host.ranks[peers->host.own] != peers->rank)
        peers->host.own++;
    for (int other = 0; other < placement->host_count; other++)
        list[other] = ddprt_peers_counterpart(peers, other, peers->host.own);
    peers->same_numbered = (ddprt_subset){list, placement->host_count, host};
    return DDPRT_OK;
}

static void free_peers(ddprt_peers *peers) {
    ddprt_cuda_free(peers->flag_received);
    free(peers->placement);
    free(peers);
}

static ddprt_status new_peers(ddprt_peers **made, const ddprt_group *ranks, const ddprt_placement *placement) {
    DDPRT_TRY(ddprt_cuda_enter());
    int size = ranks->size;
    ddprt_peers *peers = calloc(1, sizeof *peers + (2 * sizeof(ddprt_span) + sizeof(int)) * size);
    DDPRT_TRY(ddprt_expect_memory(peers));
    *peers = (ddprt_peers){.rank = ranks->rank,
                           .size = size,
                           .stream = comm_stream,
                           .received = peers->spans,
                           .sent = peers->spans + size};
    ddprt_status status = place(peers, placement);
    if (status == DDPRT_OK)
        status = ddprt_cuda_allocate((void **)&peers->flag_received, sizeof(int32_t), ddprt_peers_stream(peers),
                                     "allocating device memory");
    if (status == DDPRT_OK)
        *made = peers;
    else
        free_peers(peers);
    return status;
}

static void free_adopted(ddprt_peers *peers) {
    free(peers->nccl);
    free_peers(peers);
}

static ddprt_status adopt(ddprt_peers **made, const ddprt_gpu_group *group, const int *members,
                          const ddprt_group *ranks, const ddprt_placement *placement) {
    ddprt_peers *peers;
    DDPRT_TRY(new_peers(&peers, ranks, placement));
    peers->is_subgroup = members != NULL;
    /* One for each rank's share, and one with each rank of this host for each share that this rank stands in for. */
    int most_messages = 2 * peers->size + peers->placement->host_count * peers->host.size;
    ddprt_status status = ddprt_nccl_of_host(&peers->nccl, group, members, most_messages);
    if (status == DDPRT_OK)
        *made = peers;
    else
        free_adopted(peers);
    return status;
}

static ddprt_status connect_peers(ddprt_peers **made, const ddprt_unique_id *id, const ddprt_group *ranks,
                                  const ddprt_placement *placement) {
    ddprt_peers *peers;
    DDPRT_TRY(new_peers(&peers, ranks, placement));
    ddprt_status status =
        ddprt_nccl_status(ddprt_nccl.CommInitRank(&peers->nccl, peers->size, *id, peers->rank), "ncclCommInitRank");
    if (status != DDPRT_OK) {
        free_peers(peers);
        return status;
    }
    pthread_mutex_lock(&lock);
    ddprt_peers **end = &connected;
    while (*end)
        end = &(*end)->next;
    *made = *end = peers;
    pthread_mutex_unlock(&lock);
    return DDPRT_OK;
}

static ddprt_status launch(ddprt_peers *peers, const ddprt_call *call, int32_t *flag) {
    DDPRT_TRY(ddprt_cuda_enter());
    pthread_mutex_lock(&lock);
    ddprt_cuda_halt_if_aborted();
    ddprt_status status = ddprt_peers_launch(peers, call, flag);
    pthread_mutex_unlock(&lock);
    return status;
}

static ddprt_status sendrecv(ddprt_peers *peers, const ddprt_call *send, const ddprt_call *recv) {
    DDPRT_TRY(ddprt_cuda_enter());
    pthread_mutex_lock(&lock);
    ddprt_cuda_halt_if_aborted();
    ddprt_status status = ddprt_peers_sendrecv(peers, send, recv);
    pthread_mutex_unlock(&lock);
    return status;
}

/* Another thread may be launching, and so reading where the scratch is. */
static ddprt_status reserve(const ddprt_peers *peers, const ddprt_call *call) {
    DDPRT_TRY(ddprt_cuda_enter());
    pthread_mutex_lock(&lock);
    ddprt_status status = ddprt_peers_reserve(peers, call);
    pthread_mutex_unlock(&lock);
    return status;
}

static bool is_short_of_memory(void) {
    size_t available, total;
    return cudaMemGetInfo(&available, &total) == cudaSuccess && available < CONNECTING_NBYTES;
}

static ddprt_status check(void) {
    if (pthread_mutex_trylock(&lock) != 0)
        return DDPRT_OK;
    int error = 0;
    for (ddprt_peers *peers = connected; peers && !error; peers = peers->next) {
        int result = ddprt_nccl.CommGetAsyncError(peers->nccl, &error);
        error = result ? result : error;
    }
    pthread_mutex_unlock(&lock);
    return ddprt_nccl_status(error, "queued work");
}

static void disconnect(bool aborting) {
    if (ddprt_cuda_enter() != DDPRT_OK)
        return;
    pthread_mutex_lock(&lock);
    is_aborted = aborting;
    for (; connected; connected = connected->next)
        (aborting ? ddprt_nccl.CommAbort : ddprt_nccl.CommDestroy)(connected->nccl);
    pthread_mutex_unlock(&lock);
}

void ddprt_cuda_halt_if_aborted(void) {
    while (is_aborted)
        pause();
}

ddprt_status ddprt_cuda_connections_open(ddprt_comm_stream *table, ddprt_stream *stream) {
    comm_stream = stream;
    table->get_info = get_info;
    table->get_unique_id = get_unique_id;
    table->connect = connect_peers;
    table->launch = launch;
    table->check = check;
    table->disconnect = disconnect;
    table->adopt = adopt;
    table->free_adopted = free_adopted;
    table->sendrecv = sendrecv;
    table->reserve = reserve;
    table->is_short_of_memory = is_short_of_memory;
    table->divide = ddprt_cuda_divide;
    table->check_and_divide = ddprt_cuda_check_and_divide;
    return read_settings();
}
