#pragma once

#include "device/registry.h"
#include "error.h"
#include "internal/journal.h"

/* The host's copy of whole numbers that it has uploaded. It lets a loss count its labels with no wait. */
typedef struct {
    uint64_t version; /* of the storage, while they are its values */
    ddprt_dtype dtype;
    int32_t values[];
} ddprt_labels;

typedef struct {
    size_t references;
    ddprt_block *block; /* NULL if the memory is wrapped */
    void (*release)(void *owner);
    void *owner;
    const char *protected_because, *retired_because;
    struct ddprt_hold *holds;
    char *data;
    size_t nbytes, finite_nbytes; /* finite_nbytes from the start are known to be finite f32 */
    uint64_t version, reads;
    uint64_t journal_number; /* of the journal under which it was made, or last saved */
    uint64_t fusion_number;  /* of the fusion in which it was made, or 0 */
    ddprt_journaling journaling;
    bool is_pinned;      /* its address was given out, so it may be written with no claim */
    bool is_borrowed;    /* from a host, which says when it uses it, and may move it */
    ddprt_tensor *views; /* of borrowed memory, closed ones too */
    ddprt_uses uses;     /* by a device's streams */
    ddprt_labels *labels;
} ddprt_storage;

struct ddprt_tensor {
    ddprt_storage *storage; /* NULL once closed */
    ddprt_device *device;
    char *data;
    ddprt_dtype dtype;
    size_t count;
    ddprt_shape shape;
    int64_t strides[DDPRT_MAX_DIMS];      /* in elements */
    uint64_t journal_number;              /* of the journal that keeps this handle */
    ddprt_tensor *next_view, **listed_at; /* in its storage's `views` */
};

/* A view that unfinished work reads or writes. Whoever claims memory that it conflicts with calls `wait` first, which
 * must end the hold if it succeeds. */
typedef struct ddprt_hold {
    ddprt_tensor *view;
    bool is_written;
    ddprt_status (*wait)(ddprt_work *work);
    ddprt_work *work;
    struct ddprt_hold *next;
} ddprt_hold;

/* The hold takes over `view`, and frees it when it ends. Both do nothing for a NULL view. */
void ddprt_hold_begin(ddprt_hold *hold, ddprt_tensor *view, bool is_written, ddprt_status (*wait)(ddprt_work *work),
                      ddprt_work *work);
void ddprt_hold_end(ddprt_hold *hold);

typedef struct {
    char text[DDPRT_MAX_DIMS * 22 + 4];
} ddprt_shape_text;

/* For messages: "[2, 3]". The text lasts to the end of the statement. */
ddprt_shape_text ddprt_shape_describe(const ddprt_shape *shape);
#define DDPRT_SHAPE_OF(tensor) (ddprt_shape_describe(&(tensor)->shape).text)

ddprt_status ddprt_shape_count(size_t *count, const ddprt_shape *shape);
bool ddprt_shape_equals(const ddprt_shape *a, const ddprt_shape *b);
/* Equal shapes match, and a flat tensor matches any with as many elements. */
ddprt_status ddprt_tensor_match(const ddprt_tensor *x, const ddprt_tensor *other, const char *other_name);
ddprt_status ddprt_tensor_expect_dtype(const ddprt_tensor *x, ddprt_dtype dtype, const char *name);
ddprt_status ddprt_tensor_expect_float(const ddprt_tensor *x, const char *name);
/* That `other` matches x, and has this dtype, or any float's. They accept a NULL `other`. */
ddprt_status ddprt_tensor_expect_operand(const ddprt_tensor *x, const ddprt_tensor *other, ddprt_dtype dtype,
                                         const char *name);
ddprt_status ddprt_tensor_expect_floats(const ddprt_tensor *x, const ddprt_tensor *other, const char *name);
ddprt_status ddprt_tensor_expect_open(const ddprt_tensor *x);
ddprt_status ddprt_tensor_expect_flag(const ddprt_tensor *x);
/* `dim` may be DDPRT_FLAT. */
ddprt_status ddprt_tensor_axis(ddprt_axis *axis, const ddprt_tensor *x, int dim);

void ddprt_tensor_lay_out(ddprt_tensor *tensor, const ddprt_shape *shape); /* contiguously */
/* x's layout with `dim`, unless that is DDPRT_FLAT, and the last dimension swapped. It holds no reference. */
ddprt_tensor ddprt_tensor_with_dim_last(const ddprt_tensor *x, int dim);
/* Another handle on the storage, laid out as `layout` is. */
ddprt_status ddprt_tensor_share(ddprt_tensor **view, const ddprt_tensor *layout);
/* Adds a handle to its storage's `views`. */
void ddprt_tensor_list(ddprt_tensor *view);
/* Lets go of the storage, whatever the journal keeps. */
void ddprt_tensor_release(ddprt_tensor *tensor);
ddprt_status ddprt_tensor_new_flat(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype, size_t count);
/* Whether the spans of memory between their first and last elements meet. */
bool ddprt_tensor_overlaps(const ddprt_tensor *a, const ddprt_tensor *b);
/* Whether `tensor` is dense, and has just the elements of the dense `whole`. */
static inline bool ddprt_tensor_is_all_of(const ddprt_tensor *tensor, const ddprt_tensor *whole) {
    return tensor->storage == whole->storage && tensor->data == whole->data && tensor->count == whole->count &&
           tensor->dtype == whole->dtype && ddprt_tensor_is_contiguous(tensor);
}

/* Comes before any use of the memory: checks that it is allowed, and waits for the work that holds it. */
ddprt_status ddprt_tensor_claim(const ddprt_tensor *tensor, bool writing);
/* Says that the current stream has come to use the memory, by following work that does. */
void ddprt_tensor_note_use(const ddprt_tensor *tensor, bool writing);
/* Comes after a copy. If `dst` is on a device and may be labels, it keeps the values, where the host has them. */
void ddprt_tensor_note_labels(const ddprt_tensor *dst, const ddprt_tensor *src);
/* A claim for an operation that a fusion records, which sees to the order of the recorded ones itself. */
ddprt_status ddprt_tensor_claim_for_later(const ddprt_tensor *tensor, bool writing);
/* Runs the recorded operations that must come before this use. */
ddprt_status ddprt_fusion_make_way(const ddprt_tensor *tensor, bool writing);
uint64_t ddprt_fusion_number(void);
/* Copies between claimed tensors of one device and count that do not overlap, in any layouts and dtypes. */
ddprt_status ddprt_tensor_transfer(const ddprt_tensor *dst, const ddprt_tensor *src);

/* For the journal. `save` comes before a write. `move` may come before that, if the write is of every element: it may
 * give the tensor new memory, which saves a copy. `values` is where its present ones then are. */
uint64_t ddprt_journal_number(void);
bool ddprt_journal_is_due(const ddprt_tensor *tensor);
ddprt_status ddprt_journal_save(const ddprt_tensor *tensor);
ddprt_status ddprt_journal_move(const void **values, ddprt_tensor *tensor);
/* For a kernel that can read the journal's guard, and so needs no copy of what it writes. Returns the guard, or NULL
 * if there is none or the tensors, which may be NULL, are not all f32. The caller's claims come before the `end`. */
const int32_t *ddprt_journal_begin_guarded(const ddprt_tensor *weights, const ddprt_tensor *a, const ddprt_tensor *b);
void ddprt_journal_end_guarded(void);
/* Returns false if the handle must stay open, because its closing could not be undone. */
bool ddprt_journal_note_close(ddprt_tensor *tensor);

/* Adds reads or writes of all of the tensor, as `dtype`, to the counters. Operations and transfers do it themselves. */
void ddprt_count_moved(const ddprt_tensor *tensor, ddprt_dtype dtype, int times);

/* For a function that returns a new tensor: frees it if `status` is a failure, and returns `status`. */
ddprt_status ddprt_tensor_deliver(ddprt_tensor **result, ddprt_status status);
