/* The CUDA device: one GPU, and its streams. */
#include <string.h>

#include "backend.h"
#include "device/device.h"

enum { SMALL_NBYTES = 4000 };

typedef struct {
    ddprt_fault fault;
    char downloaded[SMALL_NBYTES];
} mapped_memory;

typedef struct {
    ddprt_cuda_queue queue; /* first, so that a stream's `native` points to this struct too */
    ddprt_staging staging;
    void *blas_workspace;
    mapped_memory *mapped;
} stream_state;

static int gpu;
static stream_state states[DDPRT_STREAM_COUNT];

static stream_state *state_of(ddprt_stream *stream) {
    return stream->native;
}

static double in_mib(size_t nbytes) {
    return (double)nbytes / (1 << 20);
}

static ddprt_status allocate(void **data, size_t nbytes) {
    cudaError_t error = cudaMalloc(data, nbytes);
    if (error != cudaErrorMemoryAllocation)
        return ddprt_cuda_status(error, "allocating device memory");
    size_t available = 0, total = 0;
    cudaMemGetInfo(&available, &total);
    cudaGetLastError();
    return ddprt_fail(DDPRT_ENOMEM,
                      "cuda: out of device memory: %.1f MiB were asked for, and GPU %d has %.1f of its %.1f MiB free. "
                      "Use a smaller batch or model, or end the other processes that `nvidia-smi` lists",
                      in_mib(nbytes), gpu, in_mib(available), in_mib(total));
}

/* cudaFree does not promise to wait for the device, so this waits first. `check` reports any error later. */
static void release(void *data, size_t nbytes) {
    (void)nbytes;
    cudaDeviceSynchronize();
    cudaFree(data);
}

static ddprt_status borrow(void **data, size_t nbytes, ddprt_stream_id id) {
    return ddprt_cuda_allocate(data, nbytes, states[id].queue.stream, "allocating a tensor");
}

/* The compute stream follows all that had its place before, so it stands for them too. */
static void give_back(void *data, unsigned streams) {
    void *users[DDPRT_STREAM_COUNT];
    int count = 0;
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++)
        if (streams >> id & 1)
            users[count++] = states[id].queue.stream;
    ddprt_cuda_host->free(data, users, count);
}

static ddprt_status use_stream(void *stream) {
    stream_state *state = &states[DDPRT_STREAM_COMPUTE];
    state->queue.stream = stream;
    return ddprt_cuda_blas_follow(&state->queue, state->blas_workspace);
}

static bool is_the_hosts(const stream_state *state) {
    return ddprt_cuda_host && state == &states[DDPRT_STREAM_COMPUTE];
}

static ddprt_status check(void) {
    ddprt_cuda_halt_if_aborted();
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++) {
        cudaError_t failure = states[id].queue.failure;
        states[id].queue.failure = cudaSuccess;
        DDPRT_CUDA_TRY(failure, "a kernel");
    }
    cudaError_t error = cudaGetLastError();
    return ddprt_cuda_status(error == cudaErrorNotReady ? cudaSuccess : error, "queued work");
}

static ddprt_status synchronize(ddprt_stream *stream) {
    DDPRT_CUDA_TRY(cudaStreamSynchronize(state_of(stream)->queue.stream), "queued work");
    return check();
}

static bool is_idle(ddprt_stream *stream) {
    ddprt_cuda_queue *queue = &state_of(stream)->queue;
    cudaError_t state = cudaStreamQuery(queue->stream);
    if (state == cudaErrorNotReady)
        return false;
    if (queue->failure == cudaSuccess)
        queue->failure = state;
    return true;
}

static ddprt_status upload(void *data, const void *host, size_t nbytes, ddprt_stream *stream) {
    stream_state *state = state_of(stream);
    return ddprt_staging_upload(data, host, nbytes, &state->staging, state->queue.stream);
}

static ddprt_status start_download(void *host, const void *data, size_t nbytes, ddprt_stream *stream) {
    return ddprt_cuda_status(
        cudaMemcpyAsync(host, data, nbytes, cudaMemcpyDeviceToHost, state_of(stream)->queue.stream), "a download");
}

static ddprt_status download(void *host, const void *data, size_t nbytes, ddprt_stream *stream) {
    void *pinned = nbytes <= SMALL_NBYTES ? state_of(stream)->mapped->downloaded : NULL;
    /* A copy to pageable memory blocks inside the driver, where it can hold up other threads. So this waits first. */
    if (!pinned)
        DDPRT_TRY(synchronize(stream));
    DDPRT_TRY(start_download(pinned ? pinned : host, data, nbytes, stream));
    DDPRT_TRY(synchronize(stream));
    if (pinned)
        memcpy(host, pinned, nbytes);
    return DDPRT_OK;
}

static ddprt_status record(void **event, ddprt_stream *stream, bool is_timed) {
    if (!*event)
        DDPRT_CUDA_TRY(
            cudaEventCreateWithFlags((cudaEvent_t *)event, is_timed ? cudaEventDefault : cudaEventDisableTiming),
            "creating an event");
    return ddprt_cuda_status(cudaEventRecord(*event, state_of(stream)->queue.stream), "recording an event");
}

static ddprt_status follow(ddprt_stream *stream, void *event) {
    return ddprt_cuda_status(cudaStreamWaitEvent(state_of(stream)->queue.stream, event, 0), "ordering two streams");
}

static bool is_reached(void *event) {
    return cudaEventQuery(event) != cudaErrorNotReady;
}

static ddprt_status wait_for(void *event) {
    cudaError_t error = cudaEventSynchronize(event);
    ddprt_cuda_halt_if_aborted();
    return ddprt_cuda_status(error, "queued work");
}

static ddprt_status seconds_between(double *seconds, void *first, void *second) {
    float milliseconds = 0;
    DDPRT_CUDA_TRY(cudaEventElapsedTime(&milliseconds, first, second), "timing a step");
    *seconds = milliseconds / 1e3;
    return DDPRT_OK;
}

static void destroy(void *event) {
    cudaEventDestroy(event);
}

static ddprt_status pin(void **data, size_t nbytes) {
    return ddprt_cuda_pin(data, nbytes, "for a step's metrics");
}

static void unpin(void *data) {
    cudaFreeHost(data);
}

static const ddprt_async ASYNC = {.record = record,
                                  .follow = follow,
                                  .is_reached = is_reached,
                                  .wait = wait_for,
                                  .seconds_between = seconds_between,
                                  .destroy = destroy,
                                  .pin = pin,
                                  .unpin = unpin,
                                  .start_download = start_download,
                                  .guarded = &ddprt_cuda_guarded};

static ddprt_status open_stream(ddprt_stream *stream, stream_state *state, int priority) {
    ddprt_cuda_queue *queue = &state->queue;
    DDPRT_CUDA_TRY(cudaDeviceGetAttribute(&queue->multiprocessors, cudaDevAttrMultiProcessorCount, gpu),
                   "counting multiprocessors");
    if (is_the_hosts(state))
        queue->stream = ddprt_cuda_host->stream;
    else
        DDPRT_CUDA_TRY(cudaStreamCreateWithPriority(&queue->stream, cudaStreamNonBlocking, priority),
                       "creating a stream");

    /* With unified addressing, which 64-bit Linux always has, kernels reach mapped memory at the host's address. */
    void *mapped = NULL;
    DDPRT_CUDA_TRY(cudaHostAlloc(&mapped, sizeof(mapped_memory), cudaHostAllocMapped), "mapping host memory");
    state->mapped = memset(mapped, 0, sizeof(mapped_memory));
    queue->launch_compiled = ddprt_cuda_launch_compiled;
    stream->native = state;
    stream->fault = &state->mapped->fault;

    ddprt_cuda_probe(stream);
    DDPRT_TRY(synchronize(stream));
    DDPRT_TRY(ddprt_staging_open(&state->staging));
    return ddprt_cuda_blas_open(queue, &state->blas_workspace);
}

static void close_stream(stream_state *state) {
    ddprt_cuda_blas_close(&state->queue, state->blas_workspace);
    ddprt_staging_close(&state->staging);
    if (state->mapped)
        cudaFreeHost(state->mapped);
    if (state->queue.stream && !is_the_hosts(state))
        cudaStreamDestroy(state->queue.stream);
    memset(state, 0, sizeof *state);
}

static ddprt_status choose_gpu(int local_rank) {
    int count = 0;
    DDPRT_CUDA_TRY(cudaGetDeviceCount(&count), "looking for GPUs");
    if (count == 0)
        return ddprt_cuda_status(cudaErrorNoDevice, "looking for GPUs");
    gpu = ddprt_cuda_host ? ddprt_cuda_host->index : local_rank % count;
    return ddprt_cuda_status(cudaSetDevice(gpu), "opening the GPU");
}

__attribute__((visibility("default"))) ddprt_module_open_fn ddprt_module_open;

ddprt_status ddprt_module_open(ddprt_backend *backend, int local_rank) {
    ddprt_cuda_host = backend->host;
    DDPRT_TRY(choose_gpu(local_rank));
    int lowest = 0, highest = 0;
    DDPRT_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "opening the GPU");

    /* The hooks' streams have priority: other ranks wait for what they send, and backward can fill the gaps. */
    ddprt_status status = DDPRT_OK;
    for (int id = 0; id < DDPRT_STREAM_COUNT && status == DDPRT_OK; id++)
        status = open_stream(&backend->streams[id], &states[id], id == DDPRT_STREAM_COMPUTE ? lowest : highest);
    if (status == DDPRT_OK)
        status = ddprt_cuda_comm_stream_open(&backend->comm_stream, gpu, highest);
    if (status != DDPRT_OK) {
        for (int id = 0; id < DDPRT_STREAM_COUNT; id++)
            close_stream(&states[id]);
        return status;
    }

    backend->name = "cuda";
    backend->is_host = false;
    backend->kernels = &ddprt_cuda_kernels;
    backend->allocate = allocate;
    backend->free = release;
    backend->upload = upload;
    backend->download = download;
    backend->async = &ASYNC;
    backend->is_idle = is_idle;
    backend->synchronize = synchronize;
    backend->check = check;
    backend->borrow = borrow;
    backend->give_back = give_back;
    backend->use_stream = use_stream;
    backend->free_scratch = ddprt_cuda_free_scratch;
    return DDPRT_OK;
}
