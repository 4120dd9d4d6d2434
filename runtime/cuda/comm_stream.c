/* The communication stream: its order against the other streams, and its copies to and from pinned memory. */
#include "backend.h"

static int own_gpu;
static ddprt_cuda_queue queue;

static cudaStream_t stream_of(ddprt_stream *other) {
    return other ? ((ddprt_cuda_queue *)other->native)->stream : queue.stream;
}

ddprt_status ddprt_cuda_enter(void) {
    static _Thread_local bool has_entered;
    if (!has_entered)
        DDPRT_CUDA_TRY(cudaSetDevice(own_gpu), "opening the GPU");
    has_entered = true;
    return DDPRT_OK;
}

static ddprt_status record_event(ddprt_event **made, ddprt_stream *other) {
    cudaEvent_t event;
    DDPRT_TRY(ddprt_cuda_enter());
    DDPRT_CUDA_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    cudaError_t error = cudaEventRecord(event, stream_of(other));
    if (error == cudaSuccess)
        *made = (ddprt_event *)event;
    else
        cudaEventDestroy(event);
    return ddprt_cuda_status(error, "recording an event");
}

/* Streams that wait for the event go on doing so. */
static void destroy_event(ddprt_event *event) {
    if (ddprt_cuda_enter() == DDPRT_OK)
        cudaEventDestroy((cudaEvent_t)event);
}

static ddprt_status query_event(bool *reached, ddprt_event *event) {
    DDPRT_TRY(ddprt_cuda_enter());
    cudaError_t state = cudaEventQuery((cudaEvent_t)event);
    ddprt_cuda_halt_if_aborted();
    *reached = state == cudaSuccess;
    return ddprt_cuda_status(state == cudaErrorNotReady ? cudaSuccess : state, "queued work");
}

static ddprt_status wait_event(ddprt_event *event) {
    DDPRT_TRY(ddprt_cuda_enter());
    return ddprt_cuda_status(cudaStreamWaitEvent(queue.stream, (cudaEvent_t)event, 0), "ordering two streams");
}

static ddprt_status stream_wait_event(ddprt_stream *other, ddprt_event *event) {
    return ddprt_cuda_status(cudaStreamWaitEvent(stream_of(other), (cudaEvent_t)event, 0), "ordering two streams");
}

static ddprt_status allocate_pinned(void **data, size_t nbytes) {
    DDPRT_TRY(ddprt_cuda_enter());
    return ddprt_cuda_pin(data, nbytes, "to stage it. Send it in smaller parts");
}

static void free_pinned(void *data, size_t nbytes) {
    (void)nbytes;
    cudaFreeHost(data);
}

static ddprt_status copy(void *dst, const void *src, size_t nbytes) {
    DDPRT_TRY(ddprt_cuda_enter());
    return ddprt_cuda_status(cudaMemcpyAsync(dst, src, nbytes, cudaMemcpyDefault, queue.stream), "staging");
}

ddprt_status ddprt_cuda_comm_stream_open(const ddprt_comm_stream **table, int gpu, int priority) {
    static ddprt_stream stream = {.native = &queue};
    static ddprt_comm_stream entries = {.record_event = record_event,
                                        .destroy_event = destroy_event,
                                        .query_event = query_event,
                                        .wait_event = wait_event,
                                        .stream_wait_event = stream_wait_event,
                                        .allocate_pinned = allocate_pinned,
                                        .free_pinned = free_pinned,
                                        .copy = copy};
    own_gpu = gpu;
    *table = &entries;
    DDPRT_TRY(ddprt_cuda_connections_open(&entries, &stream));
    DDPRT_CUDA_TRY(cudaDeviceGetAttribute(&queue.multiprocessors, cudaDevAttrMultiProcessorCount, gpu),
                   "counting multiprocessors");
    return ddprt_cuda_status(cudaStreamCreateWithPriority(&queue.stream, cudaStreamNonBlocking, priority),
                             "creating a stream");
}
