/* A ring of pinned memory. An upload is copied into it and goes on from there, so the host does not wait. */
#include <string.h>

#include "backend.h"

enum { ALIGNMENT = 256 };

ddprt_status ddprt_cuda_pin(void **data, size_t nbytes, const char *purpose_and_remedy) {
    cudaError_t error = cudaHostAlloc(data, nbytes, cudaHostAllocDefault);
    if (error != cudaErrorMemoryAllocation)
        return ddprt_cuda_status(error, "pinning host memory");
    cudaGetLastError();
    return ddprt_fail(DDPRT_ENOMEM, "cuda: cannot pin %zu MiB of host memory %s", nbytes >> 20, purpose_and_remedy);
}

ddprt_status ddprt_staging_open(ddprt_staging *staging) {
    void *memory = NULL;
    DDPRT_TRY(ddprt_cuda_pin(&memory, (size_t)DDPRT_STAGING_SLOTS * DDPRT_STAGING_SLOT_NBYTES,
                             "for uploads. Free some, or start fewer ranks on this host"));
    staging->memory = memory;
    for (int slot = 0; slot < DDPRT_STAGING_SLOTS; slot++)
        DDPRT_CUDA_TRY(cudaEventCreateWithFlags(&staging->emptied[slot], cudaEventDisableTiming), "creating an event");
    return DDPRT_OK;
}

void ddprt_staging_close(ddprt_staging *staging) {
    for (int slot = 0; slot < DDPRT_STAGING_SLOTS; slot++)
        if (staging->emptied[slot])
            cudaEventDestroy(staging->emptied[slot]);
    if (staging->memory)
        cudaFreeHost(staging->memory);
}

static ddprt_status next_slot(ddprt_staging *staging, cudaStream_t stream) {
    int next = (staging->slot + 1) % DDPRT_STAGING_SLOTS;
    DDPRT_CUDA_TRY(cudaEventRecord(staging->emptied[staging->slot], stream), "an upload");
    /* An event that was never recorded counts as done. */
    if (cudaEventQuery(staging->emptied[next]) != cudaSuccess)
        DDPRT_CUDA_TRY(cudaEventSynchronize(staging->emptied[next]), "waiting for earlier uploads");
    staging->slot = next;
    staging->used = 0;
    return DDPRT_OK;
}

ddprt_status ddprt_staging_upload(void *data, const void *host, size_t nbytes, ddprt_staging *staging,
                                  cudaStream_t stream) {
    for (size_t done = 0; done < nbytes;) {
        if (staging->used == DDPRT_STAGING_SLOT_NBYTES)
            DDPRT_TRY(next_slot(staging, stream));
        size_t room = DDPRT_STAGING_SLOT_NBYTES - staging->used;
        size_t piece = nbytes - done < room ? nbytes - done : room;
        char *pinned = staging->memory + (size_t)staging->slot * DDPRT_STAGING_SLOT_NBYTES + staging->used;
        memcpy(pinned, (const char *)host + done, piece);
        DDPRT_CUDA_TRY(cudaMemcpyAsync((char *)data + done, pinned, piece, cudaMemcpyHostToDevice, stream),
                       "an upload");
        staging->used += (piece + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        done += piece;
    }
    return DDPRT_OK;
}
