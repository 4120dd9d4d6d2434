#include "launcher/ranks.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "internal/launcher.h"
#include "launcher/process.h"
#include "mpi/remove_tree.h"

/* "PID DESCRIPTOR NAME" of the table's file. mpirun passes no descriptors on, so ranks open ours through /proc. */
#define VARIABLE "DDPRT_RANK_TABLE"

static const double KILL_SECONDS = 2; /* the longest wait for killed ranks to go */

static ddprt_ranks *table;
static size_t table_nbytes;
static int table_file = -1; /* each rank holds a shared lock on it for as long as it lives */
static pid_t cleanup_process;
static int cleanup_pipe;
static ddprt_rank_entry *own;

static bool map_table(void) {
    table_nbytes = lseek(table_file, 0, SEEK_END);
    void *memory = mmap(NULL, table_nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, table_file, 0);
    table = memory == MAP_FAILED ? NULL : memory;
    return table;
}

/* ---- The launcher's side ---- */

static void make_folder(void) {
    const char *parents[] = {"/dev/shm", getenv("TMPDIR"), "/tmp"};
    for (size_t i = 0; i < sizeof parents / sizeof *parents; i++) {
        snprintf(table->folder, sizeof table->folder, "%s/ddprt.XXXXXX", parents[i] ? parents[i] : "");
        if (parents[i] && mkdtemp(table->folder))
            return;
    }
    table->folder[0] = '\0';
}

static void kill_ranks_and_remove_folder(void) {
    for (double end = ddprt_now() + KILL_SECONDS;; usleep(2000)) {
        for (int rank = 0; rank < table->count; rank++) {
            pid_t group = atomic_exchange(&table->entries[rank].group, 0);
            if (group > 1)
                kill(-group, SIGKILL);
        }
        if (flock(table_file, LOCK_EX | LOCK_NB) == 0 || ddprt_now() > end)
            break;
    }
    if (*table->folder)
        ddprt_remove_tree(table->folder);
}

/* The process sleeps on a pipe that only the launcher holds open, and so wakes when the launcher dies. */
static bool start_cleanup_process(void) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return false;
    cleanup_process = fork();
    if (cleanup_process == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, NULL);
        setpgid(0, 0);
        prctl(PR_SET_NAME, "ddprt-cleanup");
        const int unused[] = {ends[1], STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
        for (size_t i = 0; i < sizeof unused / sizeof *unused; i++)
            close(unused[i]);
        if (read(ends[0], &(char){0}, 1) == 0)
            kill_ranks_and_remove_folder();
        _exit(0);
    }
    close(ends[0]);
    cleanup_pipe = ends[1];
    return cleanup_process > 0;
}

ddprt_ranks *ddprt_ranks_create(int count, bool needs_folder) {
    if (table) {
        munmap(table, table_nbytes);
        close(table_file);
        table = NULL;
    }
    /* On another host the same process id and descriptor may be some other file, so ranks check the name. */
    char name[48], value[96];
    snprintf(name, sizeof name, "ddprt-%.9f", ddprt_now());
    table_file = memfd_create(name, MFD_CLOEXEC);
    off_t nbytes = (off_t)(sizeof *table + count * sizeof *table->entries);
    if (table_file < 0 || ftruncate(table_file, nbytes) != 0 || !map_table())
        return NULL;
    table->count = count;
    table->first_failed = -1;
    table->stdin_offset = lseek(STDIN_FILENO, 0, SEEK_CUR);
    snprintf(value, sizeof value, "%d %d %s", getpid(), table_file, name);
    setenv(VARIABLE, value, 1);
    if (!start_cleanup_process())
        return NULL;
    if (needs_folder)
        make_folder();
    return table;
}

void ddprt_ranks_clean_up(void) {
    kill_ranks_and_remove_folder();
    kill(cleanup_process, SIGKILL);
    waitpid(cleanup_process, NULL, 0);
    close(cleanup_pipe);
}

ddprt_failure ddprt_ranks_reported_failure(void) {
    ddprt_failure worst = DDPRT_FAILURE_NONE;
    for (int rank = 0; rank < table->count; rank++)
        if (table->entries[rank].status.failure > worst)
            worst = table->entries[rank].status.failure;
    return worst;
}

const char *ddprt_launch_last_site(int rank) {
    return table ? table->entries[rank].status.site : "";
}

/* ---- A rank's side ---- */

static const char *path_of(long process, long descriptor) {
    static char path[64];
    snprintf(path, sizeof path, "/proc/%ld/fd/%ld", process, descriptor);
    return path;
}

static void reopen(int stream, const char *path, int flags) {
    int file = open(path, flags | O_NONBLOCK); /* or it would wait for a FIFO's other end */
    if (file < 0)
        return;
    fcntl(file, F_SETFL, 0);
    dup2(file, stream);
    close(file);
}

/* The rank writes past mpirun, which drops text when it ends a job, and whose own words are then easy to tell apart.
 * Rank 0 gets stdin unless that is a terminal: a rank is in the background, where reading one would stop it. */
static void use_launchers_streams(long launcher, bool with_stdin) {
    reopen(STDOUT_FILENO, path_of(launcher, table->output), O_WRONLY);
    reopen(STDERR_FILENO, path_of(launcher, table->errors), O_WRONLY);
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct stat kind;
    if (with_stdin && stat(path_of(launcher, 0), &kind) == 0 && (S_ISFIFO(kind.st_mode) || S_ISREG(kind.st_mode))) {
        reopen(STDIN_FILENO, path_of(launcher, 0), O_RDONLY);
        lseek(STDIN_FILENO, table->stdin_offset, SEEK_SET);
    }
}

/* The parent's whole life. All signals are blocked. Those from mpirun go to the whole process group, rank included. */
_Noreturn static void wait_for_rank(pid_t child, const sigset_t *signals) {
    bool is_ended_by_mpirun = false;
    for (;;) {
        siginfo_t info;
        int number = sigwaitinfo(signals, &info), status;
        if (number > 0 && info.si_pid == own->status.starter)
            is_ended_by_mpirun = is_ended_by_mpirun || number == SIGTERM;
        else if (number == SIGINT && own->status.catches_signals) /* the rank would count a copy as a second Ctrl-C */
            ddprt_status_note_signal(&own->status, number);
        else if (number > 0 && number != SIGCHLD)
            kill(child, number);
        while (waitpid(child, &status, WNOHANG | WUNTRACED | WCONTINUED) == child) {
            own->is_stopped = WIFSTOPPED(status);
            if (WIFSTOPPED(status) || WIFCONTINUED(status))
                continue;
            own->wait_status = status;
            if (status == 0 && own->status.stage == DDPRT_RANK_LEFT)
                own->group = 0;
            else if (!is_ended_by_mpirun && getppid() == own->status.starter && !ddprt_ranks_reported_failure())
                atomic_compare_exchange_strong(&table->first_failed, &(int){-1}, (int)(own - table->entries));
            _exit(ddprt_exit_code(status));
        }
    }
}

/* Returns the launcher's process id, or 0. */
static long open_table(void) {
    char *rest = getenv(VARIABLE), target[96] = "";
    const char *rank_text = getenv("OMPI_COMM_WORLD_RANK");
    if (!rest || !rank_text)
        return 0;
    long launcher = strtol(rest, &rest, 10), descriptor = strtol(rest, &rest, 10), rank = strtol(rank_text, NULL, 10);
    const char *path = path_of(launcher, descriptor);
    if (*rest && readlink(path, target, sizeof target - 1) > 0 && strstr(target, rest + 1))
        table_file = open(path, O_RDWR | O_CLOEXEC);
    unsetenv(VARIABLE); /* a command that the rank runs is not a rank */
    if (table_file < 0 || !map_table() || rank < 0 || rank >= table->count)
        return 0;
    if (flock(table_file, LOCK_SH | LOCK_NB) != 0) /* the job has been cleaned up already */
        _exit(1);
    own = &table->entries[rank];
    return launcher;
}

void ddprt_rank_fork(void) {
    long launcher = open_table();
    if (!launcher)
        return;
    setpgid(0, 0);
    own->status.starter = getppid();
    own->group = getpid();
    own->is_local = true;
    while (table->is_suspended) /* Ctrl-Z came before the launcher knew of this process */
        usleep(10000);
    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &mask);
    pid_t child = fork();
    if (child < 0) {
        perror("ddprt: error: cannot start a rank");
        _exit(1);
    }
    if (child > 0) {
        prctl(PR_SET_NAME, "ddprt-parent");
        wait_for_rank(child, &all);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    use_launchers_streams(launcher, own == table->entries);
}

bool ddprt_rank_claim_message(void) {
    if (!own)
        return true;
    if (atomic_exchange(&table->is_message_claimed, true)) {
        sleep(1); /* an exit now could end the job before the other rank has printed */
        return false;
    }
    own->status.failure = DDPRT_FAILURE_ERROR;
    return true;
}

ddprt_rank_status *ddprt_launcher_status(void) {
    return own ? &own->status : NULL;
}
