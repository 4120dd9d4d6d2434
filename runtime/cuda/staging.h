/* A ring of pinned memory. An upload is copied into it and goes on from there, so the host does not wait. */
#pragma once

#include <cuda_runtime.h>
#include <ddprt.h>

enum { DDPRT_STAGING_SLOTS = 8, DDPRT_STAGING_SLOT_NBYTES = 4 << 20 };

typedef struct {
    char *memory;
    cudaEvent_t emptied[DDPRT_STAGING_SLOTS]; /* follows the last copy out of each slot */
    int slot;
    size_t used; /* of that slot: small uploads share one */
} ddprt_staging;

ddprt_status ddprt_cuda_pin(void **data, size_t nbytes, const char *purpose_and_remedy);

/* `staging` starts as zeros. After a failure too, the caller closes it. */
ddprt_status ddprt_staging_open(ddprt_staging *staging);
void ddprt_staging_close(ddprt_staging *staging);
/* A ring serves one stream. This waits only if the device is a whole ring behind. */
ddprt_status ddprt_staging_upload(void *data, const void *host, size_t nbytes, ddprt_staging *staging,
                                  cudaStream_t stream);
