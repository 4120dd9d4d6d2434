/* Running one command after another, so that Ctrl-C ends the one that runs and leaves us to report on the rest. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "error.h"
#include "internal/experiments.h"
#include "internal/job.h"
#include "job/signals.h"

enum { SIGNAL_COUNT = 4 };
static const int SIGNALS[SIGNAL_COUNT] = {SIGINT, SIGTERM, SIGHUP, SIGTSTP};

static volatile sig_atomic_t child_pid, taken;
static struct sigaction handlers_before[SIGNAL_COUNT];
static bool is_taking;

static void suspend_with_child(void) {
    int saved = errno;
    if (child_pid > 0)
        kill(-child_pid, SIGTSTP);
    ddprt_signal_suspend_self();
    if (child_pid > 0)
        kill(-child_pid, SIGCONT);
    errno = saved;
}

static void pass_to_child(int number) {
    if (number == SIGTSTP) {
        suspend_with_child();
        return;
    }
    taken = number;
    if (child_pid > 0)
        kill(child_pid, number);
}

void ddprt_child_take_signals(bool on) {
    const struct sigaction pass = {.sa_handler = pass_to_child, .sa_flags = SA_RESTART};
    for (int i = 0; on != is_taking && i < SIGNAL_COUNT; i++) {
        sigaction(SIGNALS[i], on ? NULL : &handlers_before[i], on ? &handlers_before[i] : NULL);
        if (on && handlers_before[i].sa_handler != SIG_IGN) /* as under nohup */
            sigaction(SIGNALS[i], &pass, NULL);
    }
    is_taking = on;
}

int ddprt_child_signal(void) {
    return taken;
}

_Noreturn static void become(const char *const *argv, int output, const sigset_t *mask) {
    char columns[16];
    snprintf(columns, sizeof columns, "%d", ddprt_job_terminal_columns());
    setenv("DDPRT_TERMINAL_COLUMNS", columns, 1);
    setpgid(0, 0); /* so that it gets each Ctrl-C once, from us */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    ddprt_child_take_signals(false);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execv(argv[0], (char *const *)argv);
    fprintf(stderr, "ddprt: error: cannot run %s: %s\n", argv[0], strerror(errno));
    _exit(1);
}

static void relay(int output, char *tail, size_t tail_nbytes) {
    size_t kept = 0, half = (tail_nbytes - 1) / 2;
    for (ssize_t got; (got = read(output, tail + kept, half)) > 0 || (got < 0 && errno == EINTR);) {
        if (got < 0)
            continue;
        fwrite(tail + kept, 1, got, stderr);
        kept += got;
        if (kept > half) {
            memmove(tail, tail + kept - half, half);
            kept = half;
        }
    }
    tail[kept] = '\0';
}

ddprt_status ddprt_child_run(int *exit_code, char *tail, size_t tail_nbytes, const char *const *argv) {
    int output[2], status;
    if (tail_nbytes < 3)
        return ddprt_fail(DDPRT_EINVAL, "the tail needs room for 3 bytes, not %zu", tail_nbytes);
    fflush(NULL);
    if (pipe2(output, O_CLOEXEC) != 0)
        return ddprt_fail(DDPRT_EIO, "cannot start %s: %s", argv[0], strerror(errno));
    /* Held back until the handler knows the child, or one that came now would miss it. */
    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &mask);
    pid_t pid = fork();
    if (pid == 0)
        become(argv, output[1], &mask);
    int cause = errno;
    if (pid > 0)
        setpgid(pid, pid); /* or a Ctrl-Z might come before the child has done so */
    child_pid = pid;
    if (taken)
        pass_to_child(taken);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    close(output[1]);
    relay(output[0], tail, tail_nbytes);
    close(output[0]);
    if (pid < 0)
        return ddprt_fail(DDPRT_EIO, "cannot start %s: %s", argv[0], strerror(cause));
    pid_t waited = waitpid(pid, &status, 0);
    child_pid = 0;
    if (waited < 0)
        return ddprt_fail(DDPRT_EIO, "lost track of %s: %s", argv[0], strerror(errno));
    *exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return DDPRT_OK;
}
