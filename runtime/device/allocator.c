#include "device/allocator.h"

#include <stdlib.h>

#include "error.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

enum { SMALLEST = 256, SPARE_NBYTES = 32 << 20 };

/* Eight sizes to each doubling, so that at most a ninth of a block is wasted. */
static int size_class_of(size_t *nbytes) {
    size_t wanted = *nbytes < SMALLEST ? SMALLEST : *nbytes;
    int shift = 60 - __builtin_clzll(wanted - 1);
    size_t eighths = ((wanted - 1) >> shift) + 1;
    *nbytes = eighths << shift;
    return shift * 8 + (int)eighths - 9;
}

void ddprt_allocator_trim(ddprt_allocator *allocator, ddprt_backend *backend) {
    for (int size_class = 0; size_class < DDPRT_SIZE_CLASSES; size_class++)
        while (allocator->idle[size_class]) {
            ddprt_block *block = allocator->idle[size_class];
            allocator->idle[size_class] = block->next;
            backend->free(block->data, block->nbytes);
            free(block);
        }
    allocator->idle_nbytes = 0;
}

static ddprt_status allocate(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend, size_t nbytes,
                             int size_class) {
    /* Sizes that keep changing would otherwise leave a block in every class. */
    if (allocator->idle_nbytes + allocator->used_nbytes >
        allocator->peak_nbytes + allocator->peak_nbytes / 4 + SPARE_NBYTES)
        ddprt_allocator_trim(allocator, backend);
    void *data;
    if (backend->allocate(&data, nbytes) != DDPRT_OK) {
        ddprt_allocator_trim(allocator, backend);
        DDPRT_TRY(backend->allocate(&data, nbytes));
    }
    *block = malloc(sizeof **block);
    if (!*block) {
        backend->free(data, nbytes);
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    }
    **block = (ddprt_block){.data = data, .nbytes = nbytes, .size_class = size_class};
    return DDPRT_OK;
}

/* Prefers a block that no other stream has used, since taking another makes this stream wait. */
static ddprt_status reuse(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend, ddprt_stream_id id,
                          int size_class) {
    ddprt_block **link = &allocator->idle[size_class];
    while (!backend->is_host && *link && (*link)->streams != 1U << id)
        link = &(*link)->next;
    if (!*link)
        link = &allocator->idle[size_class];
    for (unsigned other = 0; other < DDPRT_STREAM_COUNT; other++)
        if (other != id && ((*link)->streams >> other & 1))
            DDPRT_TRY(backend->order(&backend->streams[id], &backend->streams[other]));
    *block = *link;
    *link = (*block)->next;
    allocator->idle_nbytes -= (*block)->nbytes;
    return DDPRT_OK;
}

void *ddprt_block_expose(ddprt_block *block, size_t nbytes) {
#ifdef __SANITIZE_ADDRESS__
    if (block->is_host) {
        ASAN_POISON_MEMORY_REGION(block->data, block->nbytes);
        ASAN_UNPOISON_MEMORY_REGION(block->data, nbytes);
    }
#endif
    return block->data;
}

ddprt_status ddprt_allocator_take(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend,
                                  ddprt_stream_id id, size_t nbytes) {
    size_t wanted = nbytes;
    int size_class = size_class_of(&nbytes);
    if (DDPRT_CHECKS_ADDRESSES && backend->is_host)
        ddprt_allocator_trim(allocator, backend); /* reusing a block would hide a stale pointer to it */
    DDPRT_TRY(allocator->idle[size_class] ? reuse(block, allocator, backend, id, size_class)
                                          : allocate(block, allocator, backend, nbytes, size_class));
    (*block)->streams = 1U << id;
    (*block)->is_host = backend->is_host;
    ddprt_block_expose(*block, wanted);
    allocator->used_nbytes += nbytes;
    if (allocator->used_nbytes > allocator->peak_nbytes)
        allocator->peak_nbytes = allocator->used_nbytes;
    return DDPRT_OK;
}

void ddprt_allocator_give(ddprt_allocator *allocator, ddprt_block *block) {
    ddprt_block_expose(block, 0);
    block->next = allocator->idle[block->size_class];
    allocator->idle[block->size_class] = block;
    allocator->idle_nbytes += block->nbytes;
    allocator->used_nbytes -= block->nbytes;
}
