/* What a device gives the runtime. Nothing above this table knows which device it has. */
#pragma once

#include <ddprt.h>

#include "device/async.h"
#include "device/gpu_host.h"
#include "internal/streams.h"
#include "kernels.h"

enum { DDPRT_STREAM_COUNT = 1 + DDPRT_HOOK_STREAMS };

typedef struct {
    const char *name;
    bool is_host; /* the CPU can address its memory, and its kernels are done when they return */
    const ddprt_kernels *kernels;
    const struct ddprt_comm_stream *comm_stream; /* NULL if it is the host */
    const ddprt_async *async;                    /* likewise */
    /* The device sets `native` and `fault`, which both the host and kernels can address. The runtime sets `scratch`. */
    ddprt_stream streams[DDPRT_STREAM_COUNT];

    /* Uncached memory, aligned to 256. Freeing waits for the work that may still use it. */
    ddprt_status (*allocate)(void **data, size_t nbytes);
    void (*free)(void *data, size_t nbytes);
    /* In stream order. `host` may be reused when upload returns, and is filled when download returns. */
    ddprt_status (*upload)(void *data, const void *host, size_t nbytes, ddprt_stream *stream);
    ddprt_status (*download)(void *host, const void *data, size_t nbytes, ddprt_stream *stream);

    bool (*is_idle)(ddprt_stream *stream); /* true after a failure too, which `check` then reports */
    ddprt_status (*synchronize)(ddprt_stream *stream);
    /* Reports a launch or a library call that failed since the last check. It does not wait. */
    ddprt_status (*check)(void);

    /* The runtime sets `host` before it opens a device that a framework has in use. The others are for that case. */
    const ddprt_gpu_host *host;
    ddprt_status (*borrow)(void **data, size_t nbytes, ddprt_stream_id id);
    void (*give_back)(void *data, unsigned streams); /* a bit for each stream whose queued work may use it */
    ddprt_status (*use_stream)(void *stream);
    void (*free_scratch)(void);
} ddprt_backend;

/* What a module, libddprt_NAME.so, exports as `ddprt_module_open`. `local_rank` counts the ranks of this host. */
typedef ddprt_status ddprt_module_open_fn(ddprt_backend *backend, int local_rank);

ddprt_status ddprt_cpu_open(ddprt_backend *backend);
