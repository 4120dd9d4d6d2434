/* Reads parts of a file, and checks each chunk that they touch. The last partly used chunk is kept for the next. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/pieces.h"

static const uint64_t NO_CHUNK = UINT64_MAX;

struct ddprt_source {
    int descriptor;
    const char *path, *checksums;
    uint64_t nbytes, kept; /* which chunk `chunk` holds */
    size_t chunk_nbytes;
    char chunk[];
};

/* A lack of permission or of descriptors says nothing about the file. */
static ddprt_status cannot_read(const char *path, int code) {
    bool is_damage = code == ENOENT || code == EIO || code == EBADMSG || code == EUCLEAN || code == ELOOP;
    if (code == ENOENT)
        return ddprt_fail(DDPRT_EIO, "%s is missing", path);
    return ddprt_fail(is_damage ? DDPRT_EIO : DDPRT_EINVAL, "cannot read %s: %s", path, strerror(code));
}

static ddprt_status expect_size(int descriptor, const char *path, uint64_t nbytes) {
    struct stat found;
    if (descriptor < 0 || fstat(descriptor, &found) != 0)
        return cannot_read(path, errno);
    if (!S_ISREG(found.st_mode))
        return ddprt_fail(DDPRT_EIO, "%s is not a file", path);
    if ((uint64_t)found.st_size != nbytes)
        return ddprt_fail(DDPRT_EIO, "%s is %s: it has %" PRIu64 " bytes, not %" PRIu64, path,
                          (uint64_t)found.st_size < nbytes ? "cut short" : "too long", (uint64_t)found.st_size, nbytes);
    return DDPRT_OK;
}

ddprt_status ddprt_source_open(ddprt_source **source, const char *path, uint64_t nbytes, size_t chunk_nbytes,
                               const char *checksums) {
    ddprt_source *opened = malloc(sizeof *opened + chunk_nbytes + strlen(path) + 1);
    DDPRT_TRY(ddprt_expect_memory(opened));
    *opened = (ddprt_source){.checksums = checksums, .nbytes = nbytes, .kept = NO_CHUNK, .chunk_nbytes = chunk_nbytes};
    opened->path = memcpy(opened->chunk + chunk_nbytes, path, strlen(path) + 1);
    opened->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe of that name must not hang it */
    ddprt_status status = expect_size(opened->descriptor, path, nbytes);
    if (status != DDPRT_OK) {
        ddprt_source_free(opened);
        return status;
    }
    *source = opened;
    return DDPRT_OK;
}

static ddprt_status read_chunk(char *data, const ddprt_source *source, uint64_t chunk, size_t nbytes) {
    uint64_t first = chunk * source->chunk_nbytes;
    for (size_t done = 0; done < nbytes;) {
        ssize_t got = pread(source->descriptor, data + done, nbytes - done, (off_t)(first + done));
        if (got == 0)
            return ddprt_fail(DDPRT_EIO, "%s is cut short", source->path);
        if (got < 0 && errno != EINTR)
            return cannot_read(source->path, errno);
        done += got < 0 ? 0 : got;
    }
    char digits[DDPRT_CHECKSUM_DIGITS];
    ddprt_checksum(digits, data, nbytes);
    if (memcmp(digits, source->checksums + chunk * sizeof digits, sizeof digits) != 0)
        return ddprt_fail(DDPRT_EIO, "%s is damaged: bytes %" PRIu64 " to %" PRIu64 " do not match their checksum",
                          source->path, first, first + nbytes - 1);
    return DDPRT_OK;
}

ddprt_status ddprt_source_read(void *data, ddprt_source *source, uint64_t offset, size_t nbytes) {
    if (offset > source->nbytes || nbytes > source->nbytes - offset)
        return ddprt_fail(DDPRT_EIO, "%s ends before the data that is said to be in it", source->path);
    for (size_t done = 0; done < nbytes;) {
        uint64_t chunk = (offset + done) / source->chunk_nbytes, left = source->nbytes - chunk * source->chunk_nbytes;
        size_t size = left < source->chunk_nbytes ? left : source->chunk_nbytes;
        size_t skipped = (offset + done) % source->chunk_nbytes;
        size_t taken = nbytes - done < size - skipped ? nbytes - done : size - skipped;
        if (data && taken == size) {
            DDPRT_TRY(read_chunk((char *)data + done, source, chunk, size));
        } else {
            if (source->kept != chunk) {
                source->kept = NO_CHUNK;
                DDPRT_TRY(read_chunk(source->chunk, source, chunk, size));
                source->kept = chunk;
            }
            if (data)
                memcpy((char *)data + done, source->chunk + skipped, taken);
        }
        done += taken;
    }
    return DDPRT_OK;
}

typedef struct {
    ddprt_source *source;
    uint64_t offset;
    uint64_t steps[DDPRT_MAX_DIMS]; /* the stored array's strides, in bytes */
} stored_box;

/* Reads the part of a piece from dimension `dim` inwards, in runs that are as long as they can be. */
static ddprt_status read_runs(char *host, size_t nbytes, const stored_box *stored, uint64_t offset,
                              const ddprt_shape *shape, int dim) {
    if (dim == shape->ndim || nbytes == shape->sizes[dim] * stored->steps[dim])
        return ddprt_source_read(host, stored->source, offset, nbytes);
    size_t slice_nbytes = nbytes / shape->sizes[dim];
    for (int64_t i = 0; i < shape->sizes[dim]; i++)
        DDPRT_TRY(read_runs(host ? host + i * slice_nbytes : NULL, slice_nbytes, stored,
                            offset + i * stored->steps[dim], shape, dim + 1));
    return DDPRT_OK;
}

static ddprt_status read_piece(void *context, const ddprt_piece *piece) {
    const stored_box *stored = context;
    uint64_t offset = stored->offset;
    for (int dim = 0; dim < piece->shape->ndim; dim++)
        offset += piece->offsets[dim] * stored->steps[dim];
    return read_runs(piece->host, piece->nbytes, stored, offset, piece->shape, 0);
}

ddprt_status ddprt_source_read_tensor(ddprt_tensor *box, ddprt_source *source, uint64_t offset,
                                      const ddprt_shape *whole, bool only_verify) {
    if (whole->ndim != box->shape.ndim)
        return ddprt_fail(DDPRT_EINVAL, "the box has %d dimensions, not %d", box->shape.ndim, whole->ndim);
    stored_box stored = {.source = source, .offset = offset};
    size_t element_nbytes = ddprt_dtype_nbytes(box->dtype);
    uint64_t step = element_nbytes;
    for (int dim = whole->ndim - 1; dim >= 0; dim--) {
        stored.steps[dim] = step;
        step *= whole->sizes[dim];
    }
    if (only_verify && box->count)
        return read_runs(NULL, box->count * element_nbytes, &stored, offset, &box->shape, 0);
    return ddprt_tensor_each_piece(box, true, read_piece, &stored);
}

void ddprt_source_free(ddprt_source *source) {
    if (source && source->descriptor >= 0)
        close(source->descriptor);
    free(source);
}
