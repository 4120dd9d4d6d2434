/* Tensors over mapped files, which the ranks of a machine share and the kernel pages in and out. Reading a file
 * that has been cut short raises SIGBUS, which the ddprt command explains (launcher/main.c). */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "data/reader.h"

typedef struct {
    char *start;
    size_t nbytes;
    int descriptor;
    struct stat when_mapped;
    char path[];
} mapping;

static void release(void *owner) {
    mapping *released = owner;
    if (released->start != MAP_FAILED)
        munmap(released->start, released->nbytes);
    if (released->descriptor >= 0)
        close(released->descriptor);
    free(released);
}

ddprt_status ddprt_map_array(ddprt_tensor **array, const char *path, uint64_t offset, size_t nbytes, ddprt_dtype dtype,
                             const ddprt_shape *shape) {
    *array = NULL;
    mapping *made = malloc(sizeof *made + strlen(path) + 1);
    DDPRT_TRY(ddprt_expect_memory(made));
    *made = (mapping){.start = MAP_FAILED, .nbytes = offset + nbytes, .descriptor = open(path, O_RDONLY | O_CLOEXEC)};
    memcpy(made->path, path, strlen(path) + 1);
    if (made->descriptor >= 0 && fstat(made->descriptor, &made->when_mapped) == 0 &&
        (uint64_t)made->when_mapped.st_size >= made->nbytes)
        /* Private and writable, so that a store through a raw pointer neither crashes nor reaches the file. */
        made->start =
            mmap(NULL, made->nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, made->descriptor, 0);
    ddprt_device *cpu;
    ddprt_status status = ddprt_device_open(&cpu, "cpu");
    if (status == DDPRT_OK && made->start != MAP_FAILED && memcmp(made->start, "\x1f\x8b", 2) != 0)
        status = ddprt_tensor_wrap(array, cpu, dtype, shape, made->start + offset, release, made);
    if (!*array)
        release(made);
    return status;
}

bool ddprt_file_is_unchanged(const struct stat *then, const struct stat *now) {
    return now->st_size == then->st_size && now->st_mtim.tv_sec == then->st_mtim.tv_sec &&
           now->st_mtim.tv_nsec == then->st_mtim.tv_nsec;
}

ddprt_status ddprt_fail_as_changed(const char *path) {
    return ddprt_fail(DDPRT_EIO,
                      "%s was changed while it was in use: to replace a file under a run, write another and rename it",
                      path);
}

ddprt_status ddprt_array_expect_unchanged(const ddprt_tensor *array) {
    if (!array->storage || array->storage->release != release)
        return DDPRT_OK;
    const mapping *mapped = array->storage->owner;
    struct stat now;
    if (fstat(mapped->descriptor, &now) == 0 && ddprt_file_is_unchanged(&mapped->when_mapped, &now))
        return DDPRT_OK;
    return ddprt_fail_as_changed(mapped->path);
}
