#include "job/supervisor.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "error.h"
#include "job/launcher.h"
#include "job/logbook.h"
#include "job/output.h"
#include "job/relay.h"
#include "job/report.h"
#include "job/signals.h"
#include "job/watchdog.h"

static const int SIGNALS[] = {SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGTSTP, SIGPIPE};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS, TICK_MS = 100 };

static const double RANKS_TURN = 3.8; /* past the timeout: the other ranks can say more about a stopped one */
static const double MPIRUNS_TURN = 3; /* to end the job after a rank has died, or after SIGTERM */
static const double LONGEST_TICK = 1; /* more than this, and the launcher was itself suspended */

static struct sigaction handlers_before[SIGNAL_COUNT];
static volatile sig_atomic_t ordered_by, rank_count, mpirun_pid;
static atomic_int asked_by; /* not yet passed on */

typedef struct {
    pid_t mpirun;
    ddprt_relay relay;
    ddprt_output output;
    int stopped_by; /* the signal for which the launcher has ended the job */
    bool has_killed, was_asked;
    double clock, end_by, *stopped_for;
} supervision;

static void note(int number) {
    atomic_compare_exchange_strong(&asked_by, &(int){0}, number);
    if (ddprt_signal_insists(number) || number == SIGHUP || number == SIGPIPE)
        ordered_by = number;
}

/* mpirun gives each rank a process group, which the terminal does not reach. */
static void set_ranks_suspended(bool is_suspended) {
    for (int rank = 0; rank < rank_count; rank++) {
        ddprt_logbook_entry *entry = ddprt_logbook_of(rank);
        entry->is_suspended = is_suspended;
        if (entry->pid > 1 && ddprt_logbook_is_alive(rank))
            kill(-entry->pid, is_suspended ? SIGSTOP : SIGCONT);
    }
}

static bool may_have_ranks_elsewhere(void) {
    for (int rank = 0; rank < rank_count; rank++)
        if (ddprt_logbook_of(rank)->stage == DDPRT_RANK_UNSEEN)
            return ddprt_job_is_in_allocation();
    return false;
}

/* All in the handler, since a SIGCONT that came before the launcher had stopped would be lost. */
static void suspend(int number) {
    int saved = errno;
    bool needs_mpirun = mpirun_pid && may_have_ranks_elsewhere();
    set_ranks_suspended(true);
    if (needs_mpirun)
        kill(mpirun_pid, SIGTSTP);
    ddprt_signal_suspend_self();
    set_ranks_suspended(false);
    if (needs_mpirun)
        kill(mpirun_pid, SIGCONT);
    errno = saved;
}

void ddprt_supervisor_catch_signals(int ranks) {
    asked_by = ordered_by = mpirun_pid = 0;
    rank_count = ranks;
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        int number = SIGNALS[i];
        ddprt_signal_handle(number, number == SIGTSTP ? suspend : note, &handlers_before[i]);
    }
}

void ddprt_supervisor_release_signals(void) {
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(SIGNALS[i], &handlers_before[i], NULL);
}

static void end_job(supervision *job) {
    kill(job->mpirun, SIGTERM);
    job->end_by = fmin(job->end_by, job->clock + MPIRUNS_TURN);
}

/* False if the ranks would not take it as a request. In an allocation, some may be on other hosts. */
static bool pass_on(const supervision *job, int number) {
    int catching = 0, unseen = 0, ranks = job->relay.ranks;
    for (int rank = 0; rank < ranks; rank++) {
        ddprt_logbook_entry *entry = ddprt_logbook_of(rank);
        ddprt_logbook_note_signal(entry, number);
        catching += entry->catches_signals;
        unseen += entry->stage == DDPRT_RANK_UNSEEN && ddprt_job_is_in_allocation();
    }
    if (unseen == ranks)
        kill(job->mpirun, SIGUSR1); /* the one signal that it forwards, and that ends ranks which do not catch it */
    return catching + unseen == ranks;
}

static void heed_signals(supervision *job) {
    int number = ordered_by, request = atomic_exchange(&asked_by, 0);
    job->was_asked = job->was_asked || request;
    if (!number && request && !pass_on(job, request))
        number = request;
    if (!number || job->stopped_by)
        return;
    job->stopped_by = number;
    snprintf(job->relay.cause, sizeof job->relay.cause, "the job was stopped by signal %d (%s)", number,
             strsignal(number));
    end_job(job);
}

static bool is_stopped(pid_t pid) {
    char text[128];
    snprintf(text, sizeof text, "/proc/%ld/stat", (long)pid);
    FILE *file = fopen(text, "re");
    const char *name_end = file && fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    if (file)
        fclose(file);
    return name_end && strncmp(name_end, ") T", 3) == 0;
}

static bool keeps_others_from_starting(int rank, int ranks) {
    int next = (rank + 1) % ranks;
    return ddprt_logbook_of(next)->stage == DDPRT_RANK_STARTED && !ddprt_job_is_in_allocation();
}

/* The watchdogs cannot see a rank that is stopped while MPI starts or ends, or one that is alone. */
static void look_at_ranks(supervision *job, double elapsed) {
    ddprt_relay *relay = &job->relay;
    double timeout = ddprt_watchdog_timeout(), limit = timeout + (relay->ranks > 1 ? RANKS_TURN : 0);
    for (int rank = 0; rank < relay->ranks; rank++) {
        const ddprt_logbook_entry *entry = ddprt_logbook_of(rank);
        bool is_seen = entry->stage != DDPRT_RANK_UNSEEN, is_alive = is_seen && ddprt_logbook_is_alive(rank);
        if (is_seen && !is_alive && entry->stage != DDPRT_RANK_LEFT)
            job->end_by = fmin(job->end_by, job->clock + MPIRUNS_TURN);
        bool is_stuck = is_seen ? is_alive && is_stopped(entry->pid) : keeps_others_from_starting(rank, relay->ranks);
        job->stopped_for[rank] = is_stuck ? job->stopped_for[rank] + elapsed : 0;
        if (job->stopped_for[rank] > limit && !*relay->cause) {
            snprintf(relay->cause, sizeof relay->cause, "rank %d has %s for %g seconds (the limit is --timeout)", rank,
                     is_seen ? "been stopped" : "failed to start", timeout);
            relay->is_fault = relay->is_fault || !relay->is_explained;
            end_job(job);
        }
    }
}

static void explain_killed_mpirun(supervision *job, int number) {
    ddprt_relay *relay = &job->relay;
    if (*relay->cause || relay->is_explained)
        return;
    snprintf(relay->cause, sizeof relay->cause, "mpirun was killed by signal %d (%s)", number, strsignal(number));
    relay->is_fault = !ddprt_signal_asks_to_stop(number);
    for (int rank = 0; job->has_killed && rank < relay->ranks; rank++)
        if (ddprt_logbook_of(rank)->stage != DDPRT_RANK_UNSEEN && !ddprt_logbook_is_alive(rank)) {
            snprintf(relay->cause, sizeof relay->cause, "rank %d has died, and mpirun did not end the job", rank);
            return;
        }
}

static int exit_code_of(const supervision *job, int status) {
    if (job->stopped_by)
        return 128 + job->stopped_by;
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    for (int rank = 0; code == 0 && rank < job->relay.ranks; rank++)
        code = ddprt_logbook_of(rank)->exit_code;
    return code == 0 && *job->relay.cause ? 1 : code;
}

/* Waits for a slow reader, unless the user wants the command to end. */
static void copy_rest_of_output(supervision *job) {
    for (;;) {
        struct pollfd awaited = ddprt_output_awaited(&job->output);
        bool is_patient = awaited.events == POLLOUT && !job->stopped_by && !ordered_by && !asked_by;
        if (poll(&awaited, 1, is_patient ? TICK_MS : 0) <= 0 && !is_patient)
            break;
        ddprt_output_copy(&job->output);
    }
    if (job->output.done < job->output.nbytes && !job->output.error)
        job->output.error = EINTR;
}

ddprt_status ddprt_supervise(int *exit_code, bool *is_fault, pid_t mpirun, int output, int errors) {
    int ranks = rank_count;
    mpirun_pid = mpirun;
    supervision job = {.mpirun = mpirun, .relay.ranks = ranks, .output.from = output, .end_by = INFINITY};
    job.stopped_for = calloc(ranks, sizeof *job.stopped_for);
    struct pollfd input = {.fd = errors, .events = POLLIN};
    int status = 0;
    pid_t waited;
    for (double looked_at = ddprt_seconds(); (waited = waitpid(mpirun, &status, WNOHANG)) == 0;) {
        struct pollfd both[] = {input, ddprt_output_awaited(&job.output)};
        poll(both, 2, input.fd < 0 ? 1 : TICK_MS);
        ddprt_output_copy(&job.output);
        if (both[0].revents && !ddprt_relay_copy(&job.relay, errors))
            input.fd = -1;
        heed_signals(&job);
        double elapsed = fmin(ddprt_seconds() - looked_at, LONGEST_TICK);
        if (elapsed < TICK_MS / 2e3)
            continue;
        looked_at = ddprt_seconds();
        job.clock += elapsed;
        if (job.stopped_for)
            look_at_ranks(&job, elapsed);
        if (job.clock > job.end_by)
            job.has_killed = kill(mpirun, SIGKILL) == 0;
    }
    mpirun_pid = 0;
    free(job.stopped_for);
    if (waited < 0)
        return ddprt_fail(DDPRT_ECOMM, "lost track of mpirun: %s", strerror(errno));
    copy_rest_of_output(&job);
    while (poll(&input, 1, 0) > 0 && ddprt_relay_copy(&job.relay, errors))
        continue;
    if (WIFSIGNALED(status))
        explain_killed_mpirun(&job, WTERMSIG(status));
    ddprt_relay_explain(&job.relay);
    *exit_code = exit_code_of(&job, status);
    *is_fault = *exit_code != 0 && job.relay.is_fault && !asked_by && !job.was_asked && !job.stopped_by;
    if (job.output.error && !job.stopped_by) {
        fprintf(stderr, DDPRT_REPORT_START "cannot write to stdout: %s\n", strerror(job.output.error));
        *exit_code = *exit_code ? *exit_code : 1;
    }
    /* SIGTERM is also how mpirun ends the ranks that outlive a dead one. */
    for (int rank = 0; rank < ranks; rank++)
        *is_fault = *is_fault && (!ddprt_logbook_of(rank)->signal || ddprt_logbook_of(rank)->signal == SIGTERM);
    return DDPRT_OK;
}
