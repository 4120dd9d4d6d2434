/* Writes a file chunk by chunk. Each is hashed and then written while it is in the cache. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "storage/pieces.h"

enum { WRITEBACK_NBYTES = 8 << 20 };

struct ddprt_sink {
    int descriptor;
    char *path, *checksums;
    uint64_t nbytes, written, handed_to_disk;
    size_t chunk_nbytes, waiting; /* bytes in `chunk` */
    char chunk[];
};

static ddprt_status cannot_write(const char *path, int code) {
    return ddprt_fail(DDPRT_EIO, "cannot write %s: %s", path, strerror(code));
}

ddprt_status ddprt_sink_open(ddprt_sink **sink, const char *path, uint64_t nbytes, size_t chunk_nbytes,
                             char *checksums) {
    struct rlimit limit; /* a write past it would end the process with SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && nbytes > limit.rlim_cur)
        return cannot_write(path, EFBIG);
    ddprt_sink *opened = malloc(sizeof *opened + chunk_nbytes + strlen(path) + 1);
    DDPRT_TRY(ddprt_expect_memory(opened));
    *opened = (ddprt_sink){.nbytes = nbytes, .chunk_nbytes = chunk_nbytes};
    opened->checksums = checksums;
    opened->path = memcpy(opened->chunk + chunk_nbytes, path, strlen(path) + 1);
    opened->descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (opened->descriptor < 0) {
        ddprt_status status = cannot_write(path, errno);
        free(opened);
        return status;
    }
    *sink = opened;
    return DDPRT_OK;
}

static atomic_uint calls_begun, calls_ended; /* of write and fsync */

bool ddprt_sinks_were_writing(void) {
    static unsigned ended_before;
    unsigned ended = calls_ended;
    bool were_writing = calls_begun != ended_before;
    ended_before = ended;
    return were_writing;
}

static ddprt_status write_chunk(ddprt_sink *sink, const char *data, size_t nbytes) {
    ddprt_checksum(sink->checksums + sink->written / sink->chunk_nbytes * DDPRT_CHECKSUM_DIGITS, data, nbytes);
    for (size_t done = 0; done < nbytes;) {
        calls_begun++;
        ssize_t wrote = write(sink->descriptor, data + done, nbytes - done);
        calls_ended++;
        if (wrote < 0 && errno != EINTR)
            return cannot_write(sink->path, errno);
        done += wrote < 0 ? 0 : wrote;
    }
    sink->written += nbytes;
    if (sink->written - sink->handed_to_disk >= WRITEBACK_NBYTES) {
        /* Only a head start for fsync, which reports any failure. */
        sync_file_range(sink->descriptor, (off_t)sink->handed_to_disk, (off_t)(sink->written - sink->handed_to_disk),
                        SYNC_FILE_RANGE_WRITE);
        sink->handed_to_disk = sink->written;
    }
    return DDPRT_OK;
}

ddprt_status ddprt_sink_write(ddprt_sink *sink, const void *data, size_t nbytes) {
    if (nbytes > sink->nbytes - sink->written - sink->waiting)
        return ddprt_fail(DDPRT_EINVAL, "%s is given more bytes than it was opened for", sink->path);
    for (const char *next = data; nbytes > 0;) {
        size_t room = sink->chunk_nbytes - sink->waiting, taken = nbytes < room ? nbytes : room;
        if (taken == sink->chunk_nbytes) {
            DDPRT_TRY(write_chunk(sink, next, taken));
        } else {
            memcpy(sink->chunk + sink->waiting, next, taken);
            sink->waiting = taken == room ? 0 : sink->waiting + taken;
            if (taken == room)
                DDPRT_TRY(write_chunk(sink, sink->chunk, sink->chunk_nbytes));
        }
        next += taken;
        nbytes -= taken;
    }
    return DDPRT_OK;
}

static ddprt_status write_piece(void *sink, const ddprt_piece *piece) {
    return ddprt_sink_write(sink, piece->host, piece->nbytes);
}

ddprt_status ddprt_sink_write_tensor(ddprt_sink *sink, const ddprt_tensor *tensor) {
    return ddprt_tensor_each_piece(tensor, false, write_piece, sink);
}

ddprt_status ddprt_sink_finish(ddprt_sink *sink) {
    if (sink->written + sink->waiting != sink->nbytes)
        return ddprt_fail(DDPRT_EINVAL, "%s is given fewer bytes than it was opened for", sink->path);
    if (sink->waiting)
        DDPRT_TRY(write_chunk(sink, sink->chunk, sink->waiting));
    sink->waiting = 0;
    calls_begun++;
    int synced = fsync(sink->descriptor);
    calls_ended++;
    if (synced != 0)
        return cannot_write(sink->path, errno);
    int closed = close(sink->descriptor);
    sink->descriptor = -1;
    return closed == 0 ? DDPRT_OK : cannot_write(sink->path, errno);
}

void ddprt_sink_free(ddprt_sink *sink) {
    if (sink && sink->descriptor >= 0)
        close(sink->descriptor);
    free(sink);
}
