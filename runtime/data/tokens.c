/* Token files, mapped and joined end to end. No descriptor stays open, since there may be more files than a process
 * may hold. As in mapping.c, the ddprt command explains the SIGBUS of a file that is cut short during a read. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "data/reader.h"

typedef struct {
    const char *bytes;
    ddprt_stored_array stored;
    int64_t first, count; /* of its tokens, among those of all files */
    struct stat when_mapped;
    uint64_t checked_in; /* the last read that found it unchanged */
    char path[];
} shard;

struct ddprt_tokens {
    size_t count;
    int64_t token_count;
    uint64_t reads;
    shard *shards[];
};

ddprt_status ddprt_tokens_new(ddprt_tokens **tokens, size_t capacity) {
    *tokens = calloc(1, sizeof **tokens + capacity * sizeof(shard *));
    return ddprt_expect_memory(*tokens);
}

void ddprt_tokens_free(ddprt_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++) {
        munmap((void *)tokens->shards[i]->bytes, tokens->shards[i]->when_mapped.st_size);
        free(tokens->shards[i]);
    }
    free(tokens);
}

static ddprt_status map_shard(shard *file) {
    size_t nbytes = file->stored.offset + file->count * file->stored.element_nbytes;
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    void *bytes = MAP_FAILED;
    if (descriptor >= 0 && fstat(descriptor, &file->when_mapped) == 0)
        bytes = mmap(NULL, nbytes, PROT_READ, MAP_SHARED, descriptor, 0);
    int cause = errno;
    if (descriptor >= 0)
        close(descriptor);
    if (bytes == MAP_FAILED)
        return ddprt_fail(DDPRT_EIO, "cannot map %s: %s", file->path,
                          cause == ENOMEM ? "there are more files than vm.max_map_count, or more bytes than ulimit -v"
                                          : strerror(cause));
    if ((size_t)file->when_mapped.st_size != nbytes) {
        munmap(bytes, nbytes);
        return ddprt_fail_as_changed(file->path);
    }
    /* Windows are shuffled, so reading ahead would fetch many times the bytes that are used. */
    madvise(bytes, nbytes, MADV_RANDOM);
    file->bytes = bytes;
    return DDPRT_OK;
}

ddprt_status ddprt_tokens_add(ddprt_tokens *tokens, const char *path, const ddprt_stored_array *stored) {
    size_t count;
    DDPRT_TRY(ddprt_shape_count(&count, &stored->shape));
    shard *file = malloc(sizeof *file + strlen(path) + 1);
    DDPRT_TRY(ddprt_expect_memory(file));
    *file = (shard){.stored = *stored, .first = tokens->token_count, .count = (int64_t)count};
    memcpy(file->path, path, strlen(path) + 1);
    ddprt_status status = map_shard(file);
    if (status != DDPRT_OK) {
        free(file);
        return status;
    }
    tokens->shards[tokens->count++] = file;
    tokens->token_count += file->count;
    return DDPRT_OK;
}

/* The last shard that starts at or before a position, which skips those that have no tokens. */
static shard *shard_at(const ddprt_tokens *tokens, int64_t position) {
    size_t low = 0, high = tokens->count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(tokens->shards[middle]->first <= position ? &low : &high) = middle;
    }
    return tokens->shards[low];
}

/* If the path now leads elsewhere or nowhere, the mapping still holds the file that was opened. */
static ddprt_status expect_unchanged(shard *file, uint64_t read) {
    struct stat now;
    if (file->checked_in != read && stat(file->path, &now) == 0 && now.st_dev == file->when_mapped.st_dev &&
        now.st_ino == file->when_mapped.st_ino && !ddprt_file_is_unchanged(&file->when_mapped, &now))
        return ddprt_fail_as_changed(file->path);
    file->checked_in = read;
    return DDPRT_OK;
}

/* Asks for a long run of bytes at once, which would otherwise come from the disk a page at a time. */
static void prefetch(const char *bytes, size_t nbytes) {
    enum { LONG_RUN = 1 << 14 };
    size_t in_page = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);
    if (nbytes >= LONG_RUN)
        madvise((void *)(bytes - in_page), in_page + nbytes, MADV_WILLNEED);
}

/* A negative token comes back with its sign extended, and so above every vocabulary. */
static inline uint64_t token_at(const char *bytes, int nbytes, bool is_signed, bool is_big_endian) {
    uint64_t token = 0, sign = (uint64_t)is_signed << (8 * nbytes - 1);
    for (int i = 0; i < nbytes; i++)
        token |= (uint64_t)(uint8_t)bytes[i] << 8 * (is_big_endian ? nbytes - 1 - i : i);
    return (token ^ sign) - sign;
}

static inline uint64_t widen_as(int32_t *restrict into, const char *restrict bytes, int64_t count, int nbytes,
                                bool is_signed, bool is_big_endian) {
    uint64_t greatest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t token = token_at(bytes + i * nbytes, nbytes, is_signed, is_big_endian);
        greatest = token > greatest ? token : greatest;
        into[i] = (int32_t)token;
    }
    return greatest;
}

/* Returns the greatest token. The usual forms are constants here, so that each gets a loop of its own. */
static uint64_t widen(int32_t *into, const char *bytes, int64_t count, const ddprt_stored_array *stored) {
    bool is_signed = stored->kind == DDPRT_STORED_SIGNED;
    switch (stored->is_big_endian ? 0 : stored->element_nbytes) {
    case 2: return widen_as(into, bytes, count, 2, is_signed, false);
    case 4: return widen_as(into, bytes, count, 4, is_signed, false);
    case 8: return widen_as(into, bytes, count, 8, is_signed, false);
    default: return widen_as(into, bytes, count, stored->element_nbytes, is_signed, stored->is_big_endian);
    }
}

/* Fails for the first of `count` tokens from `position` in the file that is outside the vocabulary. */
static ddprt_status refuse_stray(const shard *file, int64_t position, int64_t count, uint64_t vocabulary) {
    const ddprt_stored_array *stored = &file->stored;
    bool is_signed = stored->kind == DDPRT_STORED_SIGNED;
    for (int64_t at = position; at < position + count; at++) {
        uint64_t offset = stored->offset + at * stored->element_nbytes;
        uint64_t token = token_at(file->bytes + offset, stored->element_nbytes, is_signed, stored->is_big_endian);
        bool is_negative = is_signed && token >> 63;
        if (token >= vocabulary)
            return ddprt_fail(DDPRT_EINVAL,
                              "%s has the token %s%" PRIu64 " at position %" PRId64 " (byte %" PRIu64
                              "), but %s 0 to %" PRIu64,
                              file->path, is_negative ? "-" : "", is_negative ? -token : token, at, offset,
                              vocabulary > INT32_MAX ? "a token can only be" : "the vocabulary is", vocabulary - 1);
    }
    return ddprt_fail_as_changed(file->path);
}

ddprt_status ddprt_tokens_read(ddprt_tensor *windows, int32_t *greatest, ddprt_tokens *tokens, const int64_t *starts,
                               uint32_t vocabulary) {
    DDPRT_TRY(ddprt_tensor_claim(windows, true));
    int32_t *into = (int32_t *)windows->data;
    int64_t length = windows->shape.sizes[1];
    *greatest = 0;
    tokens->reads++;
    for (int64_t window = 0; window < windows->shape.sizes[0]; window++) {
        int64_t position = starts[window], stop = position + length;
        if (position < 0 || stop > tokens->token_count)
            return ddprt_fail(DDPRT_EINVAL, "no window of tokens starts at %" PRId64, position);
        for (int64_t count; position < stop; position += count, into += count) {
            shard *file = shard_at(tokens, position);
            DDPRT_TRY(expect_unchanged(file, tokens->reads));
            int64_t within = position - file->first;
            count = stop - position < file->count - within ? stop - position : file->count - within;
            const char *bytes = file->bytes + file->stored.offset + within * file->stored.element_nbytes;
            prefetch(bytes, count * file->stored.element_nbytes);
            uint64_t most = widen(into, bytes, count, &file->stored);
            if (most >= vocabulary)
                return refuse_stray(file, within, count, vocabulary);
            *greatest = (int32_t)most > *greatest ? (int32_t)most : *greatest;
        }
    }
    return DDPRT_OK;
}
