/* For the bindings: files of tensors: checksums, locks and durable writes. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* ---- Digests: XXH3, as hexadecimal text with no terminator ---- */

enum { DDPRT_CHECKSUM_DIGITS = 16, DDPRT_DIGEST_DIGITS = 32 };

void ddprt_checksum(char *digits, const void *data, size_t nbytes);
void ddprt_digest(char *digits, const void *data, size_t nbytes);
/* Of the elements in row-major order, whatever the layout and device. */
ddprt_status ddprt_tensor_digest(char *digits, const ddprt_tensor *tensor);

/* ---- Tensors that share memory ---- */

typedef struct {
    uintptr_t storage;  /* equal for tensors that may share memory */
    uintptr_t first;    /* the address of the first element */
    size_t span_nbytes; /* from there to the end of the last */
    int64_t strides[DDPRT_MAX_DIMS];
} ddprt_placement;

ddprt_status ddprt_tensor_placement(ddprt_placement *placement, const ddprt_tensor *tensor);
/* A flat view of `count` elements of the storage from the tensor's first, which its other views must span. */
ddprt_status ddprt_tensor_span(ddprt_tensor **view, const ddprt_tensor *tensor, size_t count);
/* Any view that lies within a contiguous tensor. `offset` and `strides` are in elements. */
ddprt_status ddprt_tensor_strided_view(ddprt_tensor **view, const ddprt_tensor *base, size_t offset,
                                       const ddprt_shape *shape, const int64_t *strides);
ddprt_status ddprt_tensor_expect_writable(const ddprt_tensor *tensor);
/* Makes every read and write of the storage fail with `reason`, which must outlive it. */
void ddprt_tensor_retire(ddprt_tensor *tensor, const char *reason);
const char *ddprt_tensor_why_retired(const ddprt_tensor *tensor); /* NULL if it is not */

/* ---- Files with a checksum for each chunk. No call needs more than a few MB, whatever the tensor's size. ---- */

typedef struct ddprt_sink ddprt_sink;
typedef struct ddprt_source ddprt_source;

/* Makes a new file of `nbytes`. Borrows `checksums`, which gets each chunk's in turn. */
ddprt_status ddprt_sink_open(ddprt_sink **sink, const char *path, uint64_t nbytes, size_t chunk_nbytes,
                             char *checksums);
ddprt_status ddprt_sink_write(ddprt_sink *sink, const void *data, size_t nbytes);
ddprt_status ddprt_sink_write_tensor(ddprt_sink *sink, const ddprt_tensor *tensor);
/* Returns when the file is on the disk. */
ddprt_status ddprt_sink_finish(ddprt_sink *sink);
void ddprt_sink_free(ddprt_sink *sink);
/* For one watching thread: whether any sink has been waiting for its disk since the last call. */
bool ddprt_sinks_were_writing(void);

/* Borrows `checksums`. These calls give DDPRT_EIO for a damaged or missing file, and for nothing else. */
ddprt_status ddprt_source_open(ddprt_source **source, const char *path, uint64_t nbytes, size_t chunk_nbytes,
                               const char *checksums);
/* Reads and verifies the chunks that hold the bytes. With `data` NULL, it only verifies. */
ddprt_status ddprt_source_read(void *data, ddprt_source *source, uint64_t offset, size_t nbytes);
/* Fills `box` from a dense array of its dtype and of the shape `whole`. `offset` is of the box's first element. */
ddprt_status ddprt_source_read_tensor(ddprt_tensor *box, ddprt_source *source, uint64_t offset,
                                      const ddprt_shape *whole, bool only_verify);
void ddprt_source_free(ddprt_source *source);

/* sum = (sum + x) / divisor, for contiguous f64 tensors on the CPU. */
ddprt_status ddprt_accumulate_mean(ddprt_tensor *sum, const ddprt_tensor *x, double divisor);

/* ---- TensorBoard's files ---- */

/* Writes `data` as a TFRecord, which is 16 bytes longer. */
void ddprt_tfrecord_frame(void *record, const void *data, size_t nbytes);

/* ---- Folders ---- */

typedef enum { DDPRT_ABSENT, DDPRT_FILE, DDPRT_FOLDER, DDPRT_SPECIAL } ddprt_file_type;
typedef struct ddprt_listing ddprt_listing;

/* Makes the folder and any that lead to it. */
ddprt_status ddprt_make_folder(const char *path);
ddprt_status ddprt_path_describe(ddprt_file_type *type, uint64_t *nbytes, const char *path);
/* Returns when the file's contents, or the folder's names, are on the disk. */
ddprt_status ddprt_path_sync(const char *path);

ddprt_status ddprt_listing_open(ddprt_listing **listing, const char *path);
/* `*name` lasts until the next call, and is NULL past the last. */
ddprt_status ddprt_listing_next(const char **name, ddprt_listing *listing);
void ddprt_listing_free(ddprt_listing *listing);

/* Locks a folder, or a file that it makes if need be, until release or death. `*lock` is -1 if another holds it.
 * Programs that this process starts do not inherit it. A file system that has no locks grants them all, and
 * `*is_enforced` is then false. */
ddprt_status ddprt_lock_take(int *lock, bool *is_enforced, const char *path);
void ddprt_lock_release(int lock);

#pragma GCC visibility pop
