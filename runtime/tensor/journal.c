/* The journal of a step's writes, by which a skipped step is undone. */
#include <stdlib.h>

#include "tensor/tensor.h"

typedef struct entry {
    ddprt_tensor whole;   /* the storage as bytes; it holds a reference */
    ddprt_tensor *before; /* what those were, or NULL if a handle was closed */
    ddprt_tensor *closed;
    struct entry *next;
} entry;

struct ddprt_journal {
    uint64_t number; /* of its current step, unique among all journals */
    bool is_open, may_record;
    entry *entries, *postponed;
    const ddprt_tensor *guard;
};

static ddprt_journal none, *current = &none;
static bool wants_recording, is_guarded;

ddprt_status ddprt_journal_new(ddprt_journal **journal) {
    *journal = calloc(1, sizeof **journal);
    return ddprt_expect_memory(*journal);
}

void ddprt_journal_free(ddprt_journal *journal) {
    if (current == journal)
        current = &none;
    ddprt_journal_end(journal);
    ddprt_journal_settle(journal, false);
    free(journal);
}

void ddprt_journal_use(ddprt_journal *journal, bool is_recording) {
    current = journal ? journal : &none;
    wants_recording = is_recording;
}

uint64_t ddprt_journal_number(void) {
    return current->number;
}

void ddprt_journal_begin(ddprt_journal *journal) {
    static uint64_t begun;
    ddprt_journal_end(journal);
    journal->number = ++begun;
    journal->is_open = journal->may_record = true;
}

void ddprt_journal_stop_recording(ddprt_journal *journal) {
    journal->may_record = false;
}

static bool is_recording_now(void) {
    return wants_recording && current->may_record;
}

void ddprt_journal_cover(ddprt_tensor *tensor, ddprt_journaling when) {
    if (tensor->storage)
        tensor->storage->journaling = when;
}

bool ddprt_journal_is_due(const ddprt_tensor *tensor) {
    const ddprt_storage *storage = tensor->storage;
    bool is_covered =
        storage->journaling == DDPRT_WHILE_RECORDING ? is_recording_now() : storage->journaling == DDPRT_ALWAYS;
    return current->is_open && is_covered && !is_guarded && storage->journal_number != current->number &&
           storage->nbytes > 0;
}

static ddprt_tensor whole_of(const ddprt_tensor *tensor) {
    ddprt_storage *storage = tensor->storage;
    ddprt_tensor whole = {.storage = storage,
                          .device = tensor->device,
                          .data = storage->data,
                          .dtype = DDPRT_U8,
                          .count = storage->nbytes};
    ddprt_tensor_lay_out(&whole, &(ddprt_shape){1, {(int64_t)storage->nbytes}});
    return whole;
}

static ddprt_status add_entry(const ddprt_tensor *tensor, ddprt_tensor *before, ddprt_tensor *closed) {
    entry *added = malloc(sizeof *added);
    DDPRT_TRY(ddprt_expect_memory(added));
    *added = (entry){whole_of(tensor), before, closed, current->entries};
    current->entries = added;
    tensor->storage->references++;
    if (before)
        tensor->storage->journal_number = current->number;
    return DDPRT_OK;
}

/* It takes over `before`. */
static ddprt_status add_copy(const ddprt_tensor *tensor, ddprt_tensor *before) {
    ddprt_status status = add_entry(tensor, before, NULL);
    if (status != DDPRT_OK)
        ddprt_tensor_free(before);
    return status;
}

ddprt_status ddprt_journal_save(const ddprt_tensor *tensor) {
    if (!ddprt_journal_is_due(tensor))
        return DDPRT_OK;
    ddprt_tensor whole = whole_of(tensor), *before;
    DDPRT_TRY(ddprt_tensor_claim(&whole, false));
    DDPRT_TRY(ddprt_tensor_new_flat(&before, tensor->device, DDPRT_U8, whole.count));
    ddprt_status status = ddprt_tensor_transfer(before, &whole);
    return status == DDPRT_OK ? add_copy(tensor, before) : ddprt_tensor_deliver(&before, status);
}

/* Nothing else may point into the storage, since its memory changes. */
static bool can_move(const ddprt_tensor *tensor) {
    const ddprt_storage *storage = tensor->storage;
    return storage->block && storage->references == 1 && !storage->is_pinned && !storage->protected_because &&
           ddprt_tensor_is_contiguous(tensor) && tensor->count * ddprt_dtype_nbytes(tensor->dtype) == storage->nbytes;
}

static void trade_memory(ddprt_tensor *a, ddprt_tensor *b) {
    ddprt_block *block = a->storage->block;
    a->storage->block = b->storage->block;
    b->storage->block = block;
    a->data = a->storage->data = a->storage->block->data;
    b->data = b->storage->data = b->storage->block->data;
}

ddprt_status ddprt_journal_move(const void **values, ddprt_tensor *tensor) {
    DDPRT_TRY(ddprt_tensor_claim(tensor, false));
    *values = tensor->data;
    if (!ddprt_journal_is_due(tensor) || !can_move(tensor))
        return DDPRT_OK;
    ddprt_tensor *before;
    DDPRT_TRY(ddprt_tensor_new_flat(&before, tensor->device, DDPRT_U8, tensor->storage->nbytes));
    DDPRT_TRY(add_copy(tensor, before));
    trade_memory(tensor, before);
    current->entries->whole.data = tensor->data;
    return DDPRT_OK;
}

ddprt_status ddprt_journal_keep(ddprt_tensor *tensor) {
    if (!tensor->storage)
        return DDPRT_OK;
    tensor->journal_number = current->number;
    return tensor->storage->is_pinned && !tensor->storage->retired_because ? ddprt_journal_save(tensor) : DDPRT_OK;
}

bool ddprt_journal_note_close(ddprt_tensor *tensor) {
    bool is_kept = is_recording_now() && tensor->journal_number == current->number;
    return !is_kept || add_entry(tensor, NULL, tensor) == DDPRT_OK;
}

static ddprt_status undo(entry *entries, ddprt_journaling which) {
    for (entry *each = entries; each; each = each->next) {
        ddprt_storage *storage = each->whole.storage;
        if (each->closed && which == DDPRT_WHILE_RECORDING) {
            each->closed->storage = storage;
            each->closed = NULL;
            storage->references++;
        } else if (each->before && storage->journaling == which) {
            DDPRT_TRY(ddprt_tensor_copy(&each->whole, each->before));
        }
    }
    return DDPRT_OK;
}

ddprt_status ddprt_journal_undo(ddprt_journal *journal, ddprt_journaling which) {
    return undo(journal->entries, which);
}

static void forget(entry **link) {
    entry *first = *link;
    *link = first->next;
    ddprt_tensor_release(&first->whole);
    ddprt_tensor_free(first->before);
    free(first);
}

void ddprt_journal_end(ddprt_journal *journal) {
    journal->is_open = journal->may_record = false;
    journal->guard = NULL;
    while (journal->entries)
        forget(&journal->entries);
}

void ddprt_journal_guard(ddprt_journal *journal, const ddprt_tensor *flag) {
    journal->guard = flag;
}

static bool is_f32(const ddprt_tensor *tensor) {
    return !tensor || tensor->dtype == DDPRT_F32;
}

const int32_t *ddprt_journal_begin_guarded(const ddprt_tensor *weights, const ddprt_tensor *a, const ddprt_tensor *b) {
    const ddprt_tensor *guard = current->guard;
    is_guarded = guard && guard->device == weights->device && is_f32(weights) && is_f32(a) && is_f32(b);
    return is_guarded ? (const int32_t *)guard->data : NULL;
}

void ddprt_journal_end_guarded(void) {
    is_guarded = false;
}

static ddprt_status launch_copies(ddprt_copies *copies, const ddprt_tensor *flag) {
    ddprt_device *device = flag->device;
    if (copies->count > 0)
        device->backend.async->guarded->copy_if(copies, (const int32_t *)flag->data, ddprt_device_stream(device));
    copies->count = 0;
    return ddprt_device_check(device);
}

static ddprt_status add_to_copies(ddprt_copies *copies, const entry *each, const ddprt_tensor *flag) {
    DDPRT_TRY(ddprt_tensor_claim(&each->whole, true));
    DDPRT_TRY(ddprt_tensor_claim(each->before, false));
    copies->at[copies->count].dst = each->whole.data;
    copies->at[copies->count].src = each->before->data;
    copies->at[copies->count++].nbytes = each->whole.count;
    return copies->count == DDPRT_MOST_COPIES ? launch_copies(copies, flag) : DDPRT_OK;
}

static bool is_wanted(const entry *each, bool with_recorded) {
    return with_recorded || (each->before && each->whole.storage->journaling == DDPRT_ALWAYS);
}

static bool is_copied_on(const entry *each, const ddprt_device *device) {
    return each->before && each->whole.device == device;
}

static ddprt_status queue_copies(const entry *entries, const ddprt_tensor *flag, bool with_recorded) {
    ddprt_copies copies = {0};
    DDPRT_TRY(ddprt_tensor_claim(flag, false));
    for (const entry *each = entries; each; each = each->next)
        if (is_wanted(each, with_recorded) && is_copied_on(each, flag->device))
            DDPRT_TRY(add_to_copies(&copies, each, flag));
    return launch_copies(&copies, flag);
}

ddprt_status ddprt_journal_undo_if(ddprt_journal *journal, const ddprt_tensor *flag, bool with_recorded) {
    is_guarded = true; /* these writes need no copy */
    ddprt_status status = queue_copies(journal->entries, flag, with_recorded);
    is_guarded = false;
    for (entry **link = &journal->entries; *link;) {
        if (is_wanted(*link, with_recorded) && !is_copied_on(*link, flag->device)) {
            link = &(*link)->next;
            continue;
        }
        if ((*link)->before)
            (*link)->whole.storage->journal_number = 0; /* so that a further write is kept again */
        forget(link);
    }
    return status;
}

bool ddprt_journal_postpone(ddprt_journal *journal) {
    ddprt_journal_settle(journal, false);
    journal->postponed = journal->entries;
    journal->entries = NULL;
    ddprt_journal_end(journal);
    for (const entry *each = journal->postponed; each; each = each->next)
        if (each->before)
            return true;
    return false;
}

ddprt_status ddprt_journal_settle(ddprt_journal *journal, bool undoes) {
    ddprt_status status = undoes ? undo(journal->postponed, DDPRT_ALWAYS) : DDPRT_OK;
    if (undoes && status == DDPRT_OK)
        status = undo(journal->postponed, DDPRT_WHILE_RECORDING);
    while (journal->postponed)
        forget(&journal->postponed);
    return status;
}
