#include "job/logbook.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"

#define VARIABLE "DDPRT_LOGBOOK"
#define NAME "ddprt-logbook"

static int file = -1;
static size_t nbytes;
static ddprt_logbook_entry *entries, unshared, *own = &unshared;

static bool map(void) {
    bool fits = file >= 0 && lseek(file, 0, SEEK_END) == (off_t)nbytes;
    void *memory = fits ? mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    entries = memory == MAP_FAILED ? NULL : memory;
    return entries;
}

/* A rank holds this lock for as long as it lives. */
static struct flock lock_of(int rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

/* A file with no name, so that nothing is left behind however the launcher ends. mpirun passes no descriptors on. */
ddprt_status ddprt_logbook_create(int ranks) {
    nbytes = ranks * sizeof *entries;
    file = memfd_create(NAME, MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, (off_t)nbytes) != 0 || !map()) {
        ddprt_set_error("cannot make memory to share with the ranks: %s", strerror(errno));
        ddprt_logbook_destroy();
        return DDPRT_ECOMM;
    }
    entries[0].stdin_offset = lseek(STDIN_FILENO, 0, SEEK_CUR);
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/fd/%d", (long)getpid(), file);
    setenv(VARIABLE, path, 1);
    return DDPRT_OK;
}

void ddprt_logbook_destroy(void) {
    if (entries)
        munmap(entries, nbytes);
    if (file >= 0)
        close(file);
    entries = NULL;
    file = -1;
    unsetenv(VARIABLE);
}

ddprt_logbook_entry *ddprt_logbook_of(int rank) {
    return &entries[rank];
}

void ddprt_logbook_note_signal(ddprt_logbook_entry *entry, int number) {
    atomic_compare_exchange_strong(&entry->signal, &(int){0}, number);
    if (number == SIGTERM)
        entry->has_sigterm = true;
}

bool ddprt_logbook_is_alive(int rank) {
    struct flock lock = lock_of(rank);
    return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* It lies beside the book, among the launcher's descriptors. A terminal is left out: a rank is in the background, where
 * reading would stop it. */
static void open_launchers_stdin(const char *book) {
    char path[64];
    snprintf(path, sizeof path, "%.*s/0", (int)(strrchr(book, '/') - book), book);
    struct stat kind;
    if (stat(path, &kind) != 0 || !(S_ISFIFO(kind.st_mode) || S_ISREG(kind.st_mode)))
        return;
    int input = open(path, O_RDONLY | O_NONBLOCK); /* or it would wait for a FIFO's writer */
    if (input < 0)
        return;
    fcntl(input, F_SETFL, 0);
    lseek(input, own->stdin_offset, SEEK_SET);
    dup2(input, STDIN_FILENO);
    close(input);
}

void ddprt_logbook_open(int rank, int ranks) {
    const char *path = getenv(VARIABLE);
    char target[64] = "";
    /* On another host the same path is some other process's file. */
    if (!path || rank >= ranks || readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "/memfd:" NAME))
        return;
    nbytes = ranks * sizeof *entries;
    file = open(path, O_RDWR | O_CLOEXEC);
    struct flock lock = lock_of(rank);
    if (!map() || fcntl(file, F_SETLK, &lock) != 0) {
        ddprt_logbook_destroy();
        return;
    }
    own = &entries[rank];
    own->pid = getpid();
    own->stage = DDPRT_RANK_STARTED;
    if (rank == 0)
        open_launchers_stdin(path);
    while (own->is_suspended) /* Ctrl-Z came before the launcher knew this process */
        usleep(10000);
}

bool ddprt_logbook_is_shared(void) {
    return own != &unshared;
}

ddprt_logbook_entry *ddprt_logbook_own(void) {
    return own;
}
