/* Runs mpirun, relays the job's output, passes signals to the ranks, and ends a job that cannot end itself. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "internal/launcher.h"
#include "launcher/process.h"
#include "launcher/ranks.h"
#include "launcher/relay.h"

enum { OUTPUT, ERRORS, MPIRUN_ERRORS, STREAM_COUNT };
enum { TICK_MS = 100 };

static const double WATCHDOG_SECONDS = 3.8; /* past the timeout, for the ranks' own, fuller report of a stopped rank */
static const double MPIRUN_SECONDS = 3;     /* for mpirun to end the job, before it is killed */
static const double CAUSE_SECONDS = 1;      /* for a rank's parent to report it, once mpirun has a notice */
static const double LONGEST_TICK = 1;       /* a longer one means that the launcher itself was suspended */

/* Global for the signal handlers. */
static struct supervisor {
    ddprt_launch_options options;
    ddprt_launch_result result;
    ddprt_ranks *ranks;
    _Atomic pid_t mpirun;
    ddprt_relay relays[STREAM_COUNT];
    atomic_bool has_signal;
    atomic_int request, order; /* a signal to pass to the ranks; one that ends the job at once */
    int stopped_by;            /* the signal for which the launcher has ended the job */
    bool has_waited_for_cause;
    double clock, kill_at; /* seconds, without the time suspended */
} job;

/* The first cause is the one that is reported. */
#define SET_CAUSE(code, fault, ...)                                                                                    \
    do {                                                                                                               \
        if (!*job.result.cause) {                                                                                      \
            job.result.exit_code = (code);                                                                             \
            job.result.is_fault = (fault);                                                                             \
            snprintf(job.result.cause, sizeof job.result.cause, __VA_ARGS__);                                          \
        }                                                                                                              \
    } while (0)

static bool is_stop_signal(int number) {
    return number == SIGINT || number == SIGTERM || number == SIGUSR1 || number == SIGHUP;
}

/* A rank that has not started here yet is counted too. */
static int count_remote_ranks(void) {
    int count = 0;
    for (int rank = 0; job.options.is_in_allocation && rank < job.ranks->count; rank++)
        count += !job.ranks->entries[rank].is_local;
    return count;
}

static void end_job(void) {
    kill(job.mpirun, SIGTERM);
    job.kill_at = fmin(job.kill_at, job.clock + MPIRUN_SECONDS);
}

/* ---- Signals ---- */

static void note_signal(int number) {
    atomic_compare_exchange_strong(&job.request, &(int){0}, number);
    job.has_signal = true;
    if (ddprt_is_second_sigint(number, ddprt_now()) || number == SIGHUP || number == SIGPIPE)
        job.order = number;
}

/* Each rank has a process group of its own, which the terminal's Ctrl-Z does not reach. */
static void set_suspended(bool is_suspended) {
    job.ranks->is_suspended = is_suspended;
    for (int rank = 0; rank < job.ranks->count; rank++) {
        pid_t group = job.ranks->entries[rank].group;
        if (group > 1)
            kill(-group, is_suspended ? SIGSTOP : SIGCONT);
    }
    if (job.mpirun > 0 && count_remote_ranks() > 0)
        kill(job.mpirun, is_suspended ? SIGTSTP : SIGCONT);
}

/* Asks the ranks to save and stop. Returns false if one of them is not in a training loop, and so would not. */
static bool ask_ranks_to_stop(int number) {
    int catching = 0, remote = count_remote_ranks();
    for (int rank = 0; rank < job.ranks->count; rank++) {
        ddprt_rank_status *status = &job.ranks->entries[rank].status;
        ddprt_status_note_signal(status, number);
        catching += status->catches_signals;
    }
    if (remote == job.ranks->count)
        kill(job.mpirun, SIGUSR1); /* the one signal that mpirun forwards */
    return catching + remote == job.ranks->count;
}

static void act_on_signals(void) {
    int number = job.order, request = atomic_exchange(&job.request, 0);
    if (!number && request && !ask_ranks_to_stop(request))
        number = request;
    if (!number || job.stopped_by)
        return;
    job.stopped_by = number;
    if (!ddprt_ranks_reported_failure())
        SET_CAUSE(128 + number, false, "the job was stopped by signal %d (%s)", number, strsignal(number));
    end_job();
}

/* ---- Why the job ends ---- */

static void set_killed(const char *who, int number) {
    SET_CAUSE(128 + number, !is_stop_signal(number), "%s was killed by signal %d (%s)%s", who, number,
              strsignal(number),
              number == SIGKILL ? ", which is also how Linux ends a process when memory runs out" : "");
}

/* Returns whether mpirun's notice about the failed rank would add nothing. It may say why MPI could not start. */
static bool check_failed_rank(void) {
    int rank = job.ranks->first_failed;
    if (rank < 0)
        return false;
    job.kill_at = fmin(job.kill_at, job.clock + MPIRUN_SECONDS);
    const ddprt_rank_entry *entry = &job.ranks->entries[rank];
    char who[32];
    snprintf(who, sizeof who, "rank %d", rank);
    int code = ddprt_exit_code(entry->wait_status);
    bool has_joined = entry->status.stage >= DDPRT_RANK_JOINED;
    if (WIFSIGNALED(entry->wait_status))
        set_killed(who, WTERMSIG(entry->wait_status));
    else
        SET_CAUSE(code ? code : 1, entry->status.stage == DDPRT_RANK_JOINED, "%s ended %s, with status %d", who,
                  has_joined ? "abruptly" : "before it had joined the job", code);
    return has_joined || WIFSIGNALED(entry->wait_status);
}

/* The ranks' watchdogs cannot see a rank that is alone, or that is stuck while MPI starts or ends. */
static void check_stuck_ranks(double *stuck_for, double elapsed) {
    int count = job.ranks->count;
    double timeout = job.options.timeout, limit = timeout + (count > 1 ? WATCHDOG_SECONDS : 0);
    for (int rank = 0; rank < count && !*job.result.cause; rank++) {
        const ddprt_rank_entry *entry = &job.ranks->entries[rank], *next = &job.ranks->entries[(rank + 1) % count];
        bool is_late = entry->status.stage == DDPRT_RANK_LOADING && next->status.stage == DDPRT_RANK_JOINING &&
                       (entry->is_local || !job.options.is_in_allocation);
        stuck_for[rank] = is_late || entry->is_stopped ? stuck_for[rank] + elapsed : 0;
        if (stuck_for[rank] <= limit)
            continue;
        if (!ddprt_ranks_reported_failure())
            SET_CAUSE(1, true, "rank %d has %s for %g seconds (the limit is --timeout)", rank,
                      is_late ? "failed to start" : "been stopped", timeout);
        stuck_for[rank] = 0;
        end_job();
    }
}

static void conclude(int wait_status) {
    ddprt_launch_result *result = &job.result;
    ddprt_failure reported = ddprt_ranks_reported_failure();
    int code = ddprt_exit_code(wait_status);
    if (WIFSIGNALED(wait_status) && !reported)
        set_killed("mpirun", WTERMSIG(wait_status));
    /* With no record of the cause, mpirun's notices have been shown, and only its exit code is known. */
    bool is_killed = code > 128 && !is_stop_signal(code - 128);
    if (is_killed && !reported)
        set_killed("a rank", code - 128);
    if (code != 0 && !reported && job.ranks->entries[0].is_local && count_remote_ranks() == 0)
        SET_CAUSE(code, false, "mpirun ended the job with status %d; any reason that it gave is above", code);
    if (!*result->cause) {
        result->is_fault = reported ? reported == DDPRT_FAILURE_FAULT : code == DDPRT_EXIT_REMOTE_FAULT;
        result->exit_code = code == DDPRT_EXIT_REMOTE_FAULT || (reported && code == 0) ? 1 : code;
    }
    for (int rank = 0; rank < job.ranks->count; rank++) {
        const ddprt_rank_status *status = &job.ranks->entries[rank].status;
        if (result->exit_code == 0)
            result->exit_code = status->exit_code;
        /* SIGTERM need not be the user's: mpirun sends it to the ranks that outlive a dead one. */
        if (status->signal && status->signal != SIGTERM)
            result->is_fault = false;
    }
    if (job.has_signal)
        result->is_fault = false;
    if (job.stopped_by)
        result->exit_code = 128 + job.stopped_by;
    else
        result->stdout_error = job.relays[OUTPUT].error;
}

/* ---- Running ---- */

/* A killed rank's sockets close before its parent learns of it, so mpirun's notice of them may come before the cause.
 */
static void wait_for_cause(void) {
    if (job.has_waited_for_cause || !job.mpirun || count_remote_ranks() > 0)
        return;
    job.has_waited_for_cause = true;
    double end = ddprt_now() + CAUSE_SECONDS;
    while (job.ranks->first_failed < 0 && !*job.result.cause && !ddprt_ranks_reported_failure() && ddprt_now() < end)
        usleep(1000);
}

/* Returns whether a stream was ready within the time. */
static bool relay_output(int timeout_ms) {
    struct pollfd awaited[STREAM_COUNT];
    for (int i = 0; i < STREAM_COUNT; i++)
        awaited[i] = ddprt_relay_awaited(&job.relays[i]);
    bool is_ready = poll(awaited, STREAM_COUNT, timeout_ms) != 0;
    ddprt_relay_copy(&job.relays[OUTPUT]);
    ddprt_relay_copy(&job.relays[ERRORS]);
    if (awaited[MPIRUN_ERRORS].revents & POLLIN)
        wait_for_cause();
    /* Once the cause is known, mpirun's notices would only bury it. But ranks on other hosts write there too. */
    bool is_explained = job.ranks->first_failed >= 0 ? check_failed_rank() : *job.result.cause != '\0';
    if ((is_explained || ddprt_ranks_reported_failure()) && count_remote_ranks() == 0)
        job.relays[MPIRUN_ERRORS].error = ECANCELED;
    if (awaited[MPIRUN_ERRORS].revents)
        ddprt_relay_copy(&job.relays[MPIRUN_ERRORS]);
    return is_ready;
}

static bool is_output_waiting(void) {
    for (int i = 0; i < STREAM_COUNT; i++)
        if (ddprt_relay_awaited(&job.relays[i]).events == POLLOUT)
            return true;
    return false;
}

/* Waits for a slow reader, unless the user wants the command to end. */
static void relay_rest_of_output(void) {
    for (;;) {
        bool is_patient = is_output_waiting() && !job.stopped_by && !job.order && !job.request;
        if (!relay_output(is_patient ? TICK_MS : 0) && !is_patient)
            break;
    }
    if (ddprt_relay_awaited(&job.relays[OUTPUT]).events == POLLOUT)
        job.relays[OUTPUT].error = EINTR;
}

/* Returns the status of waitpid. */
static int wait_for_mpirun(double *stuck_for) {
    int status = 0;
    for (double before = ddprt_now(); waitpid(job.mpirun, &status, WNOHANG) == 0;) {
        relay_output(job.relays[MPIRUN_ERRORS].from < 0 ? 1 : TICK_MS); /* its stderr ends just before it does */
        act_on_signals();
        double now = ddprt_now(), elapsed = fmin(now - before, LONGEST_TICK);
        before = now;
        job.clock += elapsed;
        check_stuck_ranks(stuck_for, elapsed);
        if (job.clock > job.kill_at)
            kill(job.mpirun, SIGKILL);
    }
    job.mpirun = 0;
    return status;
}

static bool start_mpirun(const char *const *argv, int pipes[STREAM_COUNT][2]) {
    for (int i = 0; i < STREAM_COUNT; i++) {
        if (pipe2(pipes[i], O_CLOEXEC) != 0)
            return false;
        job.relays[i] = (ddprt_relay){.from = pipes[i][0], .to = i == OUTPUT ? STDOUT_FILENO : STDERR_FILENO};
    }
    job.ranks->output = pipes[OUTPUT][1];
    job.ranks->errors = pipes[ERRORS][1];
    /* If the launcher dies, mpirun has work left only where it may have other hosts, and files outside our folder. */
    job.mpirun = ddprt_fork(pipes[OUTPUT][1], pipes[MPIRUN_ERRORS][1], *job.ranks->folder ? SIGKILL : SIGTERM);
    if (job.mpirun == 0) {
        const char *settings[] = {"OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory",
                                  "OMPI_MCA_osc_sm_backing_directory", "PRTE_MCA_prte_tmpdir_base"};
        for (size_t i = 0; *job.ranks->folder && i < sizeof settings / sizeof *settings; i++)
            setenv(settings[i], job.ranks->folder, 0);
        ddprt_exec(argv, ": install Open MPI, which is the package openmpi-bin");
    }
    close(pipes[MPIRUN_ERRORS][1]);
    pipes[MPIRUN_ERRORS][1] = -1;
    return job.mpirun > 0;
}

ddprt_launch_result ddprt_launch(const char *const *argv, const ddprt_launch_options *options) {
    job = (struct supervisor){.options = *options, .kill_at = INFINITY};
    job.ranks = ddprt_ranks_create(options->ranks, !options->is_in_allocation);
    if (!job.ranks) {
        SET_CAUSE(1, false, "cannot start the ranks: %s", strerror(errno));
        return job.result;
    }
    int pipes[STREAM_COUNT][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
    double *stuck_for = calloc(options->ranks, sizeof *stuck_for);
    ddprt_catch_signals(note_signal, set_suspended);
    if (stuck_for && start_mpirun(argv, pipes)) {
        int status = wait_for_mpirun(stuck_for);
        check_failed_rank(); /* before the cleanup kills any */
        ddprt_ranks_clean_up();
        relay_rest_of_output();
        conclude(status);
    } else {
        SET_CAUSE(1, false, "cannot start mpirun: %s", strerror(errno));
        ddprt_ranks_clean_up();
    }
    ddprt_release_signals();
    for (int i = 0; i < STREAM_COUNT; i++) {
        close(pipes[i][0]);
        close(pipes[i][1]);
    }
    free(stuck_for);
    return job.result;
}
