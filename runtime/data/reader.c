#include "data/reader.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

enum { LARGEST_DEFLATE_RATIO = 1032, LARGEST_READ = 1 << 30, SKIPPED_AT_ONCE = 1 << 16 };

struct ddprt_reader {
    gzFile file;
    uint64_t file_nbytes;
    char path[];
};

ddprt_status ddprt_reader_open(ddprt_reader **reader, const char *path) {
    struct stat found;
    if (stat(path, &found) != 0)
        return ddprt_fail(DDPRT_EIO, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(found.st_mode))
        return ddprt_fail(DDPRT_EIO, "cannot read %s: it is %snot a file", path,
                          S_ISDIR(found.st_mode) ? "a folder, " : "");
    ddprt_reader *opened = malloc(sizeof *opened + strlen(path) + 1);
    DDPRT_TRY(ddprt_expect_memory(opened));
    memcpy(opened->path, path, strlen(path) + 1);
    opened->file = gzopen(path, "rbe");
    if (!opened->file) {
        ddprt_set_error("cannot read %s: %s", path, strerror(errno));
        free(opened);
        return DDPRT_EIO;
    }
    gzbuffer(opened->file, 1 << 18);
    opened->file_nbytes = found.st_size;
    *reader = opened;
    return DDPRT_OK;
}

ddprt_status ddprt_reader_read(size_t *got, void *data, ddprt_reader *reader, size_t nbytes) {
    for (*got = 0; *got < nbytes;) {
        size_t wanted = nbytes - *got < LARGEST_READ ? nbytes - *got : LARGEST_READ;
        int code, read = gzread(reader->file, (char *)data + *got, (unsigned)wanted);
        gzerror(reader->file, &code);
        if (code != Z_OK)
            return ddprt_fail(DDPRT_EIO, "cannot read %s: %s", reader->path,
                              code == Z_ERRNO       ? strerror(errno)
                              : code == Z_BUF_ERROR ? "its gzip data is cut short"
                                                    : "its gzip data is damaged");
        if (read <= 0)
            break;
        *got += read;
    }
    return DDPRT_OK;
}

bool ddprt_reader_is_gzipped(const ddprt_reader *reader) {
    return !gzdirect(reader->file);
}

void ddprt_reader_free(ddprt_reader *reader) {
    if (reader)
        gzclose(reader->file);
    free(reader);
}

/* A gzip file ends with the length of its last part, modulo 2^32. */
static bool has_gzip_length(const char *path, uint64_t expected) {
    unsigned char tail[4];
    FILE *file = fopen(path, "rbe");
    bool is_read = file && fseek(file, -4, SEEK_END) == 0 && fread(tail, 1, 4, file) == 4;
    if (file)
        fclose(file);
    return is_read && (tail[0] | tail[1] << 8 | tail[2] << 16 | (uint32_t)tail[3] << 24) == expected;
}

ddprt_status ddprt_reader_skip(uint64_t *skipped, ddprt_reader *reader, uint64_t most) {
    char piece[SKIPPED_AT_ONCE];
    size_t got = 1;
    for (*skipped = 0; *skipped < most && got > 0; *skipped += got)
        DDPRT_TRY(
            ddprt_reader_read(&got, piece, reader, most - *skipped < sizeof piece ? most - *skipped : sizeof piece));
    return DDPRT_OK;
}

ddprt_status ddprt_content_nbytes(uint64_t *nbytes, const char *path, uint64_t expected) {
    ddprt_reader *reader;
    DDPRT_TRY(ddprt_reader_open(&reader, path));
    ddprt_status status = DDPRT_OK;
    if (!ddprt_reader_is_gzipped(reader))
        *nbytes = reader->file_nbytes;
    else if (expected > 0 && expected <= reader->file_nbytes * LARGEST_DEFLATE_RATIO && has_gzip_length(path, expected))
        *nbytes = expected;
    else
        status = ddprt_reader_skip(nbytes, reader, UINT64_MAX);
    ddprt_reader_free(reader);
    return status;
}
