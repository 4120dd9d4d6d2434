/* Making, sharing and freeing tensors. */
#include "tensor/tensor.h"

#include <stdlib.h>

#include "internal/counters.h"
#include "internal/storage.h"

static ddprt_counters counters;

ddprt_counters *ddprt_tensor_counters(void) {
    return &counters;
}

void ddprt_count_moved(const ddprt_tensor *tensor, ddprt_dtype dtype, int times) {
    counters.moved_nbytes += (double)(tensor->count * ddprt_dtype_nbytes(dtype)) * times;
}

static ddprt_status new_handle(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype,
                               const ddprt_shape *shape) {
    if ((unsigned)dtype > DDPRT_F64)
        return ddprt_fail(DDPRT_EINVAL, "there is no dtype %d", (int)dtype);
    ddprt_storage *storage = calloc(1, sizeof *storage);
    ddprt_tensor layout = {.storage = storage, .device = device, .dtype = dtype};
    ddprt_status status = storage ? ddprt_shape_count(&layout.count, shape) : ddprt_fail(DDPRT_ENOMEM, "out of memory");
    if (status == DDPRT_OK) {
        ddprt_tensor_lay_out(&layout, shape);
        storage->nbytes = layout.count * ddprt_dtype_nbytes(dtype);
        storage->journal_number = ddprt_journal_number();
        storage->fusion_number = ddprt_fusion_number();
        status = ddprt_tensor_share(tensor, &layout);
    }
    if (status != DDPRT_OK)
        free(storage);
    return status;
}

ddprt_status ddprt_tensor_new(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype,
                              const ddprt_shape *shape) {
    DDPRT_TRY(new_handle(tensor, device, dtype, shape));
    ddprt_storage *storage = (*tensor)->storage;
    ddprt_status status = ddprt_allocator_take(&storage->block, &device->allocator, &device->backend, device->current,
                                               (*tensor)->count * ddprt_dtype_nbytes(dtype));
    if (status != DDPRT_OK)
        return ddprt_tensor_deliver(tensor, status);
    (*tensor)->data = storage->data = storage->block->data;
    ddprt_tensor_note_use(*tensor, true); /* a kernel may fill it with no claim */
    counters.allocations++;
    counters.allocated_nbytes += (double)storage->nbytes;
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_new_flat(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype, size_t count) {
    return ddprt_tensor_new(tensor, device, dtype, &(ddprt_shape){1, {(int64_t)count}});
}

ddprt_status ddprt_tensor_wrap(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype, const ddprt_shape *shape,
                               void *data, void (*release)(void *owner), void *owner) {
    if ((uintptr_t)data % ddprt_dtype_nbytes(dtype))
        return ddprt_fail(DDPRT_EINVAL, "the memory is not aligned for %s", ddprt_dtype_name(dtype));
    DDPRT_TRY(new_handle(tensor, device, dtype, shape));
    (*tensor)->data = (*tensor)->storage->data = data;
    (*tensor)->storage->release = release;
    (*tensor)->storage->owner = owner;
    return DDPRT_OK;
}

void ddprt_tensor_list(ddprt_tensor *view) {
    view->listed_at = &view->storage->views;
    view->next_view = *view->listed_at;
    *view->listed_at = view;
    if (view->next_view)
        view->next_view->listed_at = &view->next_view;
}

static void unlist(ddprt_tensor *view) {
    *view->listed_at = view->next_view;
    if (view->next_view)
        view->next_view->listed_at = view->listed_at;
}

ddprt_status ddprt_tensor_share(ddprt_tensor **view, const ddprt_tensor *layout) {
    DDPRT_TRY(ddprt_tensor_expect_open(layout));
    *view = malloc(sizeof **view);
    DDPRT_TRY(ddprt_expect_memory(*view));
    **view = *layout;
    (*view)->journal_number = 0;
    (*view)->listed_at = NULL;
    if (layout->storage->is_borrowed)
        ddprt_tensor_list(*view);
    layout->storage->references++;
    return DDPRT_OK;
}

void ddprt_tensor_release(ddprt_tensor *tensor) {
    ddprt_storage *storage = tensor->storage;
    tensor->storage = NULL;
    if (!storage || --storage->references > 0)
        return;
    for (ddprt_tensor *view = storage->views; view; view = view->next_view)
        view->listed_at = NULL;
    if (storage->block)
        ddprt_allocator_give(&tensor->device->allocator, storage->block);
    if (storage->release) {
        ddprt_device_wait(tensor->device); /* the owner may free memory that queued kernels still use */
        storage->release(storage->owner);
    }
    free(storage->labels);
    free(storage);
}

void ddprt_tensor_close(ddprt_tensor *tensor) {
    if (tensor->storage && ddprt_journal_note_close(tensor))
        ddprt_tensor_release(tensor);
}

void ddprt_tensor_free(ddprt_tensor *tensor) {
    if (tensor && tensor->listed_at)
        unlist(tensor);
    if (tensor)
        ddprt_tensor_release(tensor);
    free(tensor);
}

ddprt_status ddprt_tensor_deliver(ddprt_tensor **result, ddprt_status status) {
    if (status != DDPRT_OK) {
        ddprt_tensor_free(*result);
        *result = NULL;
    } else if (*result && (*result)->storage->version == 0) { /* a kernel filled it with no claim */
        ddprt_count_moved(*result, (*result)->dtype, 1);
    }
    return status;
}

void ddprt_tensor_protect(ddprt_tensor *tensor, const char *reason) {
    if (tensor->storage)
        tensor->storage->protected_because = reason;
}

void ddprt_tensor_retire(ddprt_tensor *tensor, const char *reason) {
    if (tensor->storage)
        tensor->storage->retired_because = reason;
}

const char *ddprt_tensor_why_retired(const ddprt_tensor *tensor) {
    return tensor->storage ? tensor->storage->retired_because : NULL;
}

void ddprt_hold_begin(ddprt_hold *hold, ddprt_tensor *view, bool is_written, ddprt_status (*wait)(ddprt_work *work),
                      ddprt_work *work) {
    if (!view)
        return;
    *hold = (ddprt_hold){view, is_written, wait, work, view->storage->holds};
    view->storage->holds = hold;
}

void ddprt_hold_end(ddprt_hold *hold) {
    if (!hold->view)
        return;
    ddprt_hold **link = &hold->view->storage->holds;
    while (*link != hold)
        link = &(*link)->next;
    *link = hold->next;
    ddprt_tensor_free(hold->view);
}

static ddprt_status wait_for_holds(const ddprt_tensor *tensor, bool writing) {
    for (const ddprt_hold *hold = tensor->storage->holds; hold;) {
        bool conflicts = (writing || hold->is_written) && ddprt_tensor_overlaps(hold->view, tensor);
        if (conflicts)
            DDPRT_TRY(hold->wait(hold->work));
        hold = conflicts ? tensor->storage->holds : hold->next; /* a wait changes the list */
    }
    return DDPRT_OK;
}

void ddprt_tensor_note_use(const ddprt_tensor *tensor, bool writing) {
    if (!tensor->device->backend.async)
        return;
    ddprt_uses_add(&tensor->storage->uses, tensor->device, writing);
    if (tensor->storage->block)
        tensor->storage->block->streams |= 1U << tensor->device->current;
}

ddprt_status ddprt_tensor_claim(const ddprt_tensor *tensor, bool writing) {
    DDPRT_TRY(ddprt_fusion_make_way(tensor, writing));
    return ddprt_tensor_claim_for_later(tensor, writing);
}

ddprt_status ddprt_tensor_claim_for_later(const ddprt_tensor *tensor, bool writing) {
    DDPRT_TRY(ddprt_tensor_expect_open(tensor));
    ddprt_storage *storage = tensor->storage;
    if (storage->retired_because)
        return ddprt_fail(DDPRT_EINVAL, "%s", storage->retired_because);
    if (writing && storage->protected_because)
        return ddprt_fail(DDPRT_EINVAL, "the tensor is read-only: %s", storage->protected_because);
    for (int dim = 0; writing && tensor->count && dim < tensor->shape.ndim; dim++)
        if (tensor->strides[dim] == 0 && tensor->shape.sizes[dim] > 1)
            return ddprt_fail(DDPRT_EINVAL, "an expanded view cannot be written: clone it first");
    DDPRT_TRY(wait_for_holds(tensor, writing));
    if (tensor->device->backend.async)
        DDPRT_TRY(ddprt_uses_wait(&storage->uses, tensor->device, writing));
    ddprt_tensor_note_use(tensor, writing);
    storage->reads += !writing;
    if (!writing)
        return DDPRT_OK;
    size_t offset = tensor->data - storage->data;
    storage->finite_nbytes = offset < storage->finite_nbytes ? offset : storage->finite_nbytes;
    storage->version++;
    return ddprt_journal_save(tensor);
}

double ddprt_tensor_reads(const ddprt_tensor *tensor) {
    return tensor->storage ? (double)tensor->storage->reads : 0;
}

double ddprt_tensor_version(const ddprt_tensor *tensor) {
    return tensor->storage ? (double)tensor->storage->version : 0;
}

/* Where a dense f32 tensor ends in its storage. 0 for any other, and for wrapped or pinned memory, which may be
 * written with no claim. */
static size_t end_of_floats(const ddprt_tensor *tensor) {
    const ddprt_storage *storage = tensor->storage;
    if (!storage || !(storage->block || storage->is_borrowed) || storage->is_pinned || tensor->dtype != DDPRT_F32 ||
        !ddprt_tensor_is_contiguous(tensor))
        return 0;
    return tensor->data - tensor->storage->data + tensor->count * sizeof(float);
}

void ddprt_tensor_note_finite(const ddprt_tensor *tensor) {
    size_t end = end_of_floats(tensor);
    if (end > 0 && end > tensor->storage->finite_nbytes &&
        end - tensor->count * sizeof(float) <= tensor->storage->finite_nbytes)
        tensor->storage->finite_nbytes = end;
}

bool ddprt_tensor_is_known_finite(const ddprt_tensor *tensor) {
    size_t end = end_of_floats(tensor);
    return end > 0 && end <= tensor->storage->finite_nbytes;
}

ddprt_status ddprt_tensor_data(void **data, const ddprt_tensor *tensor) {
    DDPRT_TRY(ddprt_tensor_expect_open(tensor));
    if (!ddprt_tensor_is_contiguous(tensor))
        return ddprt_fail(DDPRT_EINVAL, "the tensor is not contiguous: clone it first");
    DDPRT_TRY(ddprt_tensor_claim(tensor, !tensor->storage->protected_because));
    tensor->storage->is_pinned = true;
    *data = tensor->data;
    return DDPRT_OK;
}

const ddprt_shape *ddprt_tensor_shape(const ddprt_tensor *tensor) {
    return &tensor->shape;
}

size_t ddprt_tensor_count(const ddprt_tensor *tensor) {
    return tensor->count;
}

ddprt_dtype ddprt_tensor_dtype(const ddprt_tensor *tensor) {
    return tensor->dtype;
}

ddprt_device *ddprt_tensor_device(const ddprt_tensor *tensor) {
    return tensor->device;
}
