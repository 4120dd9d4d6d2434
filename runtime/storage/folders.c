#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "internal/storage.h"

ddprt_status ddprt_make_folder(const char *path) {
    char *partial = strdup(path);
    DDPRT_TRY(ddprt_expect_memory(partial));
    for (char *slash = partial; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(partial, 0777); /* if this one matters, the last one fails too */
        *slash = '/';
    }
    free(partial);
    struct stat found;
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return ddprt_fail(DDPRT_EIO, "cannot make the folder %s: %s", path, strerror(errno));
    if (stat(path, &found) != 0 || !S_ISDIR(found.st_mode))
        return ddprt_fail(DDPRT_EIO, "cannot make the folder %s: a file has that name", path);
    return DDPRT_OK;
}

ddprt_status ddprt_path_describe(ddprt_file_type *type, uint64_t *nbytes, const char *path) {
    struct stat found;
    *type = DDPRT_ABSENT;
    *nbytes = 0;
    if (stat(path, &found) != 0)
        return errno == ENOENT || errno == ENOTDIR ? DDPRT_OK
                                                   : ddprt_fail(DDPRT_EIO, "cannot read %s: %s", path, strerror(errno));
    *type = S_ISREG(found.st_mode) ? DDPRT_FILE : S_ISDIR(found.st_mode) ? DDPRT_FOLDER : DDPRT_SPECIAL;
    *nbytes = found.st_size;
    return DDPRT_OK;
}

ddprt_status ddprt_path_sync(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    /* EINVAL: some file systems have nothing to sync in a folder. */
    bool is_synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
    ddprt_status status = is_synced ? DDPRT_OK : ddprt_fail(DDPRT_EIO, "cannot write %s: %s", path, strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

ddprt_status ddprt_listing_open(ddprt_listing **listing, const char *path) {
    *listing = (ddprt_listing *)opendir(path);
    return *listing ? DDPRT_OK : ddprt_fail(DDPRT_EIO, "cannot list %s: %s", path, strerror(errno));
}

ddprt_status ddprt_listing_next(const char **name, ddprt_listing *listing) {
    do {
        errno = 0;
        const struct dirent *entry = readdir((DIR *)listing);
        if (!entry && errno)
            return ddprt_fail(DDPRT_EIO, "cannot list it: %s", strerror(errno));
        *name = entry ? entry->d_name : NULL;
    } while (*name && (strcmp(*name, ".") == 0 || strcmp(*name, "..") == 0));
    return DDPRT_OK;
}

void ddprt_listing_free(ddprt_listing *listing) {
    if (listing)
        closedir((DIR *)listing);
}

ddprt_status ddprt_lock_take(int *lock, bool *is_enforced, const char *path) {
    *lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666); /* NFS locks only what is open for writing */
    if (*lock < 0 && errno == EISDIR)
        *lock = open(path, O_RDONLY | O_CLOEXEC);
    if (*lock < 0)
        return ddprt_fail(DDPRT_EIO, "cannot lock %s: %s", path, strerror(errno));
    *is_enforced = flock(*lock, LOCK_EX | LOCK_NB) == 0;
    if (!*is_enforced && errno == EWOULDBLOCK) {
        close(*lock);
        *lock = -1;
    }
    return DDPRT_OK;
}

void ddprt_lock_release(int lock) {
    close(lock);
}
