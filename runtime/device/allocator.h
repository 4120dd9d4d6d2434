/* A cache of a device's memory, so that a steady step asks the device for none. */
#pragma once

#include "device/streams.h"

/* AddressSanitizer knows the bounds and the life of a block only if it comes from malloc, and goes back there. */
#ifdef __SANITIZE_ADDRESS__
enum { DDPRT_CHECKS_ADDRESSES = 1 };
#else
enum { DDPRT_CHECKS_ADDRESSES = 0 };
#endif

typedef struct ddprt_block {
    void *data;
    size_t nbytes;
    unsigned streams;       /* a bit for each stream whose queued work may use it */
    ddprt_stream_id owner;  /* the stream whose pool it is in */
    ddprt_clocks idle_from; /* each stream's clock when it was given back */
    int size_class;
    bool is_host, is_in_slab;
    uint64_t given_at;
    struct ddprt_block *next;
} ddprt_block;

enum { DDPRT_SIZE_CLASSES = 8 * 64 };

typedef struct {
    ddprt_block *idle[DDPRT_SIZE_CLASSES];
    size_t idle_nbytes; /* that could be freed */
    size_t used_nbytes, peak_nbytes;
    uint64_t given;           /* how many blocks have been given back */
    const ddprt_clocks *seen; /* by each of the device's streams; NULL for the host's memory */
    struct {
        char *data;
        size_t used_nbytes;
    } slabs[DDPRT_STREAM_COUNT];
    const ddprt_backend *lender; /* if set, blocks come from its host's cache, and none is kept here */
} ddprt_allocator;

/* Returns the block's data, of which AddressSanitizer will let only the first `nbytes` be used. */
void *ddprt_block_expose(ddprt_block *block, size_t nbytes);

/* The block is safe to use on the stream `id` at once. No stream is made to wait for another. */
ddprt_status ddprt_allocator_take(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend,
                                  ddprt_stream_id id, size_t nbytes);
void ddprt_allocator_give(ddprt_allocator *allocator, ddprt_block *block);
/* Gives the idle blocks back to the device. */
void ddprt_allocator_trim(ddprt_allocator *allocator, ddprt_backend *backend);
