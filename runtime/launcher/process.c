#include "launcher/process.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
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

pid_t ddprt_fork(int output, int errors, int death_signal) {
    /* Signals wait until the child has its process group and has dropped our handlers. */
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

/* A slot is free while its id is 0. */
static volatile sig_atomic_t children[DDPRT_MOST_CHILDREN], last_signal;
static int outputs[DDPRT_MOST_CHILDREN];

static void forward_to_children(int number) {
    last_signal = number;
    for (int slot = 0; slot < DDPRT_MOST_CHILDREN; slot++)
        if (children[slot] > 0)
            kill(children[slot], number);
}

static void suspend_children(bool is_suspended) {
    for (int slot = 0; slot < DDPRT_MOST_CHILDREN; slot++)
        if (children[slot] > 0)
            kill(-children[slot], is_suspended ? SIGTSTP : SIGCONT);
}

void ddprt_child_forward_signals(bool on) {
    if (on)
        ddprt_catch_signals(forward_to_children, suspend_children);
    else
        ddprt_release_signals();
}

int ddprt_child_signal(void) {
    return last_signal;
}

int ddprt_allowed_cores(int *cores, int most) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return -1;
    int count = 0;
    for (int core = 0; core < CPU_SETSIZE && count < most; core++)
        if (CPU_ISSET(core, &allowed))
            cores[count++] = core;
    return count;
}

static void pin_or_exit(const int *cores, int core_count) {
    cpu_set_t chosen = {0};
    for (int i = 0; i < core_count; i++)
        CPU_SET(cores[i], &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen) != 0) {
        fprintf(stderr, "ddprt: error: cannot keep a run to its cores (%s)\n", strerror(errno));
        _exit(1);
    }
}

int ddprt_child_start(const char *const *argv, const int *cores, int core_count) {
    int slot = 0, output[2];
    while (slot < DDPRT_MOST_CHILDREN && children[slot])
        slot++;
    errno = EAGAIN;
    if (slot == DDPRT_MOST_CHILDREN || pipe2(output, O_CLOEXEC) != 0)
        return -1;
    /* Signals wait until the child is in its slot, so that it gets each of them once. */
    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &mask);
    pid_t pid = ddprt_fork(output[1], output[1], SIGTERM);
    if (pid > 0) {
        children[slot] = pid;
        outputs[slot] = output[0];
        if (last_signal)
            kill(pid, last_signal);
    }
    sigprocmask(SIG_SETMASK, &mask, NULL);
    if (pid == 0) {
        if (core_count > 0)
            pin_or_exit(cores, core_count);
        ddprt_exec(argv, "");
    }
    close(output[1]);
    if (pid < 0)
        close(output[0]);
    return pid < 0 ? -1 : slot;
}

/* The search starts after the last child that was heard, so that one which prints without pause starves no other. */
static int wait_for_output(void) {
    static int slot;
    struct pollfd watched[DDPRT_MOST_CHILDREN];
    int count = 0;
    for (int i = 0; i < DDPRT_MOST_CHILDREN; i++) {
        watched[i] = (struct pollfd){.fd = children[i] ? outputs[i] : -1, .events = POLLIN};
        count = children[i] ? i + 1 : count;
    }
    errno = ECHILD;
    if (count == 0)
        return -1;
    while (poll(watched, count, -1) < 0)
        if (errno != EINTR)
            return -1;
    do
        slot = (slot + 1) % count;
    while (!watched[slot].revents);
    return slot;
}

bool ddprt_child_wait(ddprt_child_event *event) {
    int slot = wait_for_output(), status;
    if (slot < 0)
        return false;
    event->slot = slot;
    event->nbytes = (int)read(outputs[slot], event->text, sizeof event->text);
    if (event->nbytes != 0)
        return event->nbytes > 0;
    close(outputs[slot]);
    bool has_ended = waitpid(children[slot], &status, 0) > 0;
    children[slot] = 0;
    event->exit_code = has_ended ? ddprt_exit_code(status) : -1;
    return has_ended;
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
