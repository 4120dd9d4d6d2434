#include "launcher/process.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "internal/launcher.h"

/* ---- Signals ---- */

static const int SIGNALS[] = {SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE, SIGTSTP};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

static struct sigaction handlers_before[SIGNAL_COUNT];
static void (*signal_callback)(int), (*suspend_callback)(bool);

/* Suspending is all done here, since a SIGCONT that came before this process had stopped would be lost. */
static void handle(int number) {
    int saved = errno;
    if (number == SIGTSTP) {
        struct sigaction handler;
        suspend_callback(true);
        sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &handler);
        raise(SIGTSTP);
        sigaction(SIGTSTP, &handler, NULL);
        suspend_callback(false);
    } else {
        signal_callback(number);
    }
    errno = saved;
}

void ddprt_catch_signals(void (*on_signal)(int), void (*set_suspended)(bool)) {
    ddprt_release_signals();
    signal_callback = on_signal;
    suspend_callback = set_suspended;
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        int flags = SA_RESTART | (SIGNALS[i] == SIGTSTP ? SA_NODEFER : 0);
        if (sigaction(SIGNALS[i], NULL, &handlers_before[i]) == 0 && handlers_before[i].sa_handler != SIG_IGN)
            sigaction(SIGNALS[i], &(struct sigaction){.sa_handler = handle, .sa_flags = flags}, NULL);
    }
}

void ddprt_release_signals(void) {
    for (int i = 0; signal_callback && i < SIGNAL_COUNT; i++)
        sigaction(SIGNALS[i], &handlers_before[i], NULL);
    signal_callback = NULL;
}

/* ---- Children ---- */

static volatile sig_atomic_t child, last_signal;

pid_t ddprt_fork(int output, int errors, int death_signal) {
    /* Signals wait until the child has its process group and has dropped our handlers, and we know its id. */
    sigset_t all, mask;
    sigfillset(&all);
    fflush(NULL);
    sigprocmask(SIG_BLOCK, &all, &mask);
    pid_t pid = fork();
    if (pid >= 0)
        setpgid(pid, pid);
    if (pid == 0) {
        ddprt_release_signals();
        prctl(PR_SET_PDEATHSIG, death_signal);
        signal(SIGTTOU, SIG_IGN);
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
        dup2(errors, STDERR_FILENO);
    }
    child = pid;
    if (pid > 0 && last_signal)
        kill(pid, last_signal);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    return pid;
}

void ddprt_exec(const char *const *argv, const char *remedy) {
    execvp(argv[0], (char *const *)argv);
    fprintf(stderr, "ddprt: error: cannot run %s (%s)%s\n", argv[0], strerror(errno), remedy);
    _exit(1);
}

int ddprt_exit_code(int wait_status) {
    return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

double ddprt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void forward_to_child(int number) {
    last_signal = number;
    if (child > 0)
        kill(child, number);
}

static void suspend_child(bool is_suspended) {
    if (child > 0)
        kill(-child, is_suspended ? SIGTSTP : SIGCONT);
}

void ddprt_child_forward_signals(bool on) {
    if (on)
        ddprt_catch_signals(forward_to_child, suspend_child);
    else
        ddprt_release_signals();
}

int ddprt_child_signal(void) {
    return last_signal;
}

static void copy_to_stderr(int from, char *tail, size_t tail_nbytes) {
    size_t kept = 0, half = (tail_nbytes - 1) / 2;
    for (ssize_t got; (got = read(from, tail + kept, half)) > 0;) {
        fwrite(tail + kept, 1, got, stderr);
        kept += got;
        if (kept > half) {
            memmove(tail, tail + kept - half, half);
            kept = half;
        }
    }
    tail[kept] = '\0';
}

int ddprt_child_run(char *tail, size_t tail_nbytes, const char *const *argv) {
    int output[2], status;
    if (pipe2(output, O_CLOEXEC) != 0)
        return -1;
    pid_t pid = ddprt_fork(output[1], output[1], SIGTERM);
    if (pid == 0)
        ddprt_exec(argv, "");
    close(output[1]);
    copy_to_stderr(output[0], tail, tail_nbytes);
    close(output[0]);
    bool has_ended = pid > 0 && waitpid(pid, &status, 0) == pid;
    child = 0;
    return has_ended ? ddprt_exit_code(status) : -1;
}

/* ---- The network of --link ---- */

static bool write_file(const char *path, const char *format, unsigned id) {
    FILE *file = fopen(path, "we");
    if (file)
        fprintf(file, format, id, id);
    return file && fclose(file) == 0;
}

/* Without root it takes a user namespace. The process then keeps only the capability that its children inherit, since a
 * rank could not open the descriptors of a launcher that had more. */
bool ddprt_enter_private_network(void) {
    unsigned user = geteuid(), group = getegid(), kept = 1U << CAP_NET_ADMIN;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct capabilities[2] = {{.effective = kept, .permitted = kept, .inheritable = kept}};
    return unshare(CLONE_NEWNET) == 0 ||
           (unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && write_file("/proc/self/setgroups", "deny", 0) &&
            write_file("/proc/self/uid_map", "%u %u 1", user) && write_file("/proc/self/gid_map", "%u %u 1", group) &&
            syscall(SYS_capset, &header, capabilities) == 0 &&
            prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_NET_ADMIN, 0, 0) == 0);
}
