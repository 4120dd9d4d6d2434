#include "device/allocator.h"

#include <stdlib.h>

#include "error.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

enum { SMALLEST = 256, CLASSES_TO_DOUBLE = 8, SPARE_NBYTES = 32 << 20 };
enum { SLAB_NBYTES = 32 << 20, LARGEST_IN_SLAB = 1 << 20 };

/* Eight sizes to each doubling, so that at most a ninth of a block is wasted. */
static int size_class_of(size_t *nbytes) {
    size_t wanted = *nbytes < SMALLEST ? SMALLEST : *nbytes;
    int shift = 60 - __builtin_clzll(wanted - 1);
    size_t eighths = ((wanted - 1) >> shift) + 1;
    *nbytes = eighths << shift;
    return shift * 8 + (int)eighths - 9;
}

/* Frees the idle blocks that were given back before `given` reached `since`. */
static void free_older(ddprt_allocator *allocator, ddprt_backend *backend, uint64_t since) {
    for (int size_class = 0; size_class < DDPRT_SIZE_CLASSES; size_class++)
        for (ddprt_block **link = &allocator->idle[size_class]; *link;) {
            ddprt_block *block = *link;
            if (block->given_at >= since || block->is_in_slab) {
                link = &block->next;
                continue;
            }
            *link = block->next;
            allocator->idle_nbytes -= block->nbytes;
            backend->free(block->data, block->nbytes);
            free(block);
        }
}

void ddprt_allocator_trim(ddprt_allocator *allocator, ddprt_backend *backend) {
    free_older(allocator, backend, UINT64_MAX);
}

/* Without a limit, sizes that keep changing would leave a block in every class. */
static bool is_full(const ddprt_allocator *allocator) {
    return allocator->idle_nbytes + allocator->used_nbytes >
           allocator->peak_nbytes + allocator->peak_nbytes / 4 + SPARE_NBYTES;
}

/* Frees the blocks that have been idle longest. The others will soon be wanted, and new memory costs page faults. */
static void make_room(ddprt_allocator *allocator, ddprt_backend *backend) {
    for (uint64_t age = allocator->given; is_full(allocator); age /= 2)
        free_older(allocator, backend, allocator->given - age);
}

/* A hook's small temporaries pile up until Lua collects them, and each would cost a call of the device's allocator. So
 * they are cut from one slab, which is never freed, for as long as that has room. */
static void *cut_from_slab(ddprt_allocator *allocator, ddprt_backend *backend, ddprt_stream_id id, size_t nbytes) {
    if (!allocator->seen || id == DDPRT_STREAM_COMPUTE || nbytes > LARGEST_IN_SLAB)
        return NULL;
    size_t offset = allocator->slabs[id].used_nbytes, end = offset + (nbytes + SMALLEST - 1) / SMALLEST * SMALLEST;
    if (end > SLAB_NBYTES ||
        (!offset && backend->allocate((void **)&allocator->slabs[id].data, SLAB_NBYTES) != DDPRT_OK))
        return NULL;
    allocator->slabs[id].used_nbytes = end;
    return allocator->slabs[id].data + offset;
}

static ddprt_status ask_device(void **data, ddprt_allocator *allocator, ddprt_backend *backend, size_t nbytes) {
    make_room(allocator, backend);
    if (backend->allocate(data, nbytes) == DDPRT_OK)
        return DDPRT_OK;
    ddprt_allocator_trim(allocator, backend);
    return backend->allocate(data, nbytes);
}

static ddprt_status allocate(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend,
                             ddprt_stream_id id, size_t nbytes, int size_class) {
    ddprt_block *made = malloc(sizeof *made);
    DDPRT_TRY(ddprt_expect_memory(made));
    void *data = cut_from_slab(allocator, backend, id, nbytes);
    *made = (ddprt_block){.data = data, .nbytes = nbytes, .size_class = size_class, .is_in_slab = data != NULL};
    ddprt_status status = data ? DDPRT_OK : ask_device(&made->data, allocator, backend, nbytes);
    if (status == DDPRT_OK)
        *block = made;
    else
        free(made);
    return status;
}

/* Whether a stream is ordered after the events that cover the other streams' uses of an idle block. */
static bool is_free_for(const ddprt_block *block, const ddprt_allocator *allocator, ddprt_stream_id id) {
    for (unsigned other = 0; other < DDPRT_STREAM_COUNT; other++)
        if ((block->streams >> other & 1) && block->idle_from.of[other] > allocator->seen[id].of[other])
            return false;
    return true;
}

static ddprt_block **find_in_class(ddprt_allocator *allocator, ddprt_stream_id id, int size_class, bool may_steal) {
    for (ddprt_block **link = &allocator->idle[size_class]; *link; link = &(*link)->next)
        if (!allocator->seen || (((*link)->owner == id || may_steal) && is_free_for(*link, allocator, id)))
            return link;
    return NULL;
}

/* The link to an idle block that the stream should take, or NULL if a new one is better. A stream keeps to its own
 * pool while there is room, or the pools would never settle. A hook's sizes may follow its data, so it takes a larger
 * block sooner than a new one. */
static ddprt_block **find_idle(ddprt_allocator *allocator, ddprt_stream_id id, int size_class) {
    ddprt_block **link = find_in_class(allocator, id, size_class, false);
    bool is_short = !link && is_full(allocator),
         may_be_larger = is_short || (allocator->seen && id != DDPRT_STREAM_COMPUTE);
    for (int larger = size_class; !link && may_be_larger && larger <= size_class + CLASSES_TO_DOUBLE; larger++)
        link = find_in_class(allocator, id, larger, is_short);
    return link;
}

static ddprt_status reuse(ddprt_block **block, ddprt_allocator *allocator, ddprt_block **link) {
    *block = *link;
    *link = (*block)->next;
    allocator->idle_nbytes -= (*block)->is_in_slab ? 0 : (*block)->nbytes;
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

static ddprt_status borrow(ddprt_block **block, const ddprt_backend *lender, ddprt_stream_id id, size_t nbytes) {
    nbytes = (nbytes ? nbytes + SMALLEST - 1 : SMALLEST) / SMALLEST * SMALLEST;
    void *data;
    DDPRT_TRY(lender->borrow(&data, nbytes, id));
    *block = malloc(sizeof **block);
    if (!*block) {
        lender->give_back(data, 0);
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    }
    **block = (ddprt_block){.data = data, .nbytes = nbytes};
    return DDPRT_OK;
}

ddprt_status ddprt_allocator_take(ddprt_block **block, ddprt_allocator *allocator, ddprt_backend *backend,
                                  ddprt_stream_id id, size_t nbytes) {
    size_t wanted = nbytes;
    int size_class = size_class_of(&nbytes);
    if (DDPRT_CHECKS_ADDRESSES && backend->is_host)
        ddprt_allocator_trim(allocator, backend); /* reusing a block would hide a stale pointer to it */
    ddprt_block **link = find_idle(allocator, id, size_class);
    DDPRT_TRY(allocator->lender ? borrow(block, allocator->lender, id, wanted)
              : link            ? reuse(block, allocator, link)
                                : allocate(block, allocator, backend, id, nbytes, size_class));
    (*block)->owner = id;
    (*block)->streams = 1U << id;
    (*block)->is_host = backend->is_host;
    ddprt_block_expose(*block, wanted);
    allocator->used_nbytes += (*block)->nbytes;
    if (allocator->used_nbytes > allocator->peak_nbytes)
        allocator->peak_nbytes = allocator->used_nbytes;
    return DDPRT_OK;
}

void ddprt_allocator_give(ddprt_allocator *allocator, ddprt_block *block) {
    allocator->used_nbytes -= block->nbytes;
    if (allocator->lender) {
        allocator->lender->give_back(block->data, block->streams);
        free(block);
        return;
    }
    ddprt_block_expose(block, 0);
    block->given_at = allocator->given++;
    for (int id = 0; allocator->seen && id < DDPRT_STREAM_COUNT; id++)
        block->idle_from.of[id] = allocator->seen[id].of[id];
    block->next = allocator->idle[block->size_class];
    allocator->idle[block->size_class] = block;
    allocator->idle_nbytes += block->is_in_slab ? 0 : block->nbytes;
}
