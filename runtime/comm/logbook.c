#include "comm/logbook.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define VARIABLE "DDPRT_LOGBOOK"
#define NAME "ddprt-logbook"

static char (*entries)[DDPRT_SITE_NBYTES];
static int own_rank;

static void map(int file, int ranks) {
    size_t nbytes = ranks * sizeof *entries;
    bool fits = file >= 0 && lseek(file, 0, SEEK_END) == (off_t)nbytes;
    void *memory = fits ? mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    entries = memory == MAP_FAILED ? NULL : memory;
}

/* A file with no name, so that nothing is left behind however the launcher ends. mpirun passes no descriptors on. */
void ddprt_logbook_create(int ranks) {
    int file = memfd_create(NAME, MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, (off_t)(ranks * sizeof *entries)) != 0)
        return;
    map(file, ranks);
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/fd/%d", (long)getpid(), file);
    setenv(VARIABLE, path, 1);
}

const char *ddprt_logbook_read(int rank) {
    return entries ? entries[rank] : "";
}

void ddprt_logbook_open(int rank, int ranks) {
    const char *path = getenv(VARIABLE);
    char target[64] = "";
    /* On another host the same path is some other process's file. */
    if (!path || readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "/memfd:" NAME))
        return;
    int file = open(path, O_RDWR | O_CLOEXEC);
    map(file, ranks);
    own_rank = rank;
    if (file >= 0)
        close(file);
}

void ddprt_logbook_write(const char site[DDPRT_SITE_NBYTES]) {
    if (entries && *site)
        memcpy(entries[own_rank], site, strlen(site) + 1);
}
