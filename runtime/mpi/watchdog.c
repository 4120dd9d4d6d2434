/* A thread on each rank that notices a stall, and that ends the job with one message when any rank is in trouble. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "comm/queue.h"
#include "mpi/job.h"

static const double TICK = 0.02;
static const double LONGEST_TICK = 1; /* a longer one means that the job was suspended, and not stalled */

static ddprt_root *root; /* NULL until the job is joined */
static bool is_launched;
static pthread_t thread;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

/* Under the lock. */
static bool is_running;
static double timeout = 300, activity_since;
static char activity[DDPRT_SITE_NBYTES];
static struct {
    int64_t step;
    int bucket;
} position;
static ddprt_rank_report own;

ddprt_status ddprt_watchdog_set_timeout(double seconds) {
    if (!(seconds > 0))
        return ddprt_fail(DDPRT_EINVAL, "the timeout must be over 0 seconds, not %g", seconds);
    pthread_mutex_lock(&lock);
    timeout = seconds;
    pthread_mutex_unlock(&lock);
    return DDPRT_OK;
}

void ddprt_job_set_position(int64_t step, int bucket) {
    pthread_mutex_lock(&lock);
    position.step = step;
    position.bucket = bucket;
    pthread_mutex_unlock(&lock);
}

void ddprt_job_watch(const char *what) {
    pthread_mutex_lock(&lock);
    ddprt_site_copy(activity, what);
    if (what)
        activity_since = ddprt_seconds();
    pthread_mutex_unlock(&lock);
}

static ddprt_rank_report make_report(void) {
    ddprt_queue_state queue = root ? ddprt_queue_inspect(root) : (ddprt_queue_state){0};
    char call[DDPRT_TEXT_NBYTES] = "", when[64];
    if (queue.has_label)
        ddprt_label_describe(call, &queue.label);
    pthread_mutex_lock(&lock);
    ddprt_rank_report report = own;
    ddprt_position_describe(when, sizeof when, position.step, position.bucket);
    char doing[DDPRT_SITE_NBYTES];
    memcpy(doing, activity, sizeof doing);
    report.timeout = own.signal ? own.timeout : timeout;
    pthread_mutex_unlock(&lock);
    report.answered = true;
    if (report.trouble == DDPRT_TROUBLE_ERROR)
        return report;
    if (queue.is_waiting) {
        report.is_waiting = !queue.is_on_device;
        snprintf(report.text, sizeof report.text, "%s %s", queue.is_on_device ? "its GPU has not finished" : "is at",
                 call);
        return report;
    }
    snprintf(report.text, sizeof report.text, "is %s%s%s%s%s", *doing ? "still in " : "not in a collective", doing,
             when, *call ? "; its last collective was " : "", call);
    return report;
}

static void *watch(void *unused) {
    pid_t launcher = ddprt_rank_starter();
    double excused_until = 0, looked_at = ddprt_seconds();
    pthread_mutex_lock(&lock);
    while (is_running && own.trouble == DDPRT_TROUBLE_NONE) {
        struct timespec until = ddprt_deadline_after(TICK);
        pthread_cond_timedwait(&wake_up, &lock, &until);
        double now = ddprt_seconds(), elapsed = now - looked_at;
        looked_at = now;
        if (elapsed > LONGEST_TICK)
            excused_until = now + timeout;
        ddprt_queue_state queue = ddprt_queue_inspect(root);
        if (is_launched && ddprt_rank_starter() != launcher) {
            ddprt_remove_mpirun_files(launcher);
            _exit(1);
        }
        bool stalled =
            queue.is_waiting ? now - queue.waiting_since > timeout : *activity && now - activity_since > timeout;
        /* A wait in an overhead collective is another rank's delay: it is saving, or will raise the alarm. */
        bool is_own_time = elapsed <= LONGEST_TICK && !(queue.is_waiting && queue.label.is_overhead);
        own.signal = ddprt_overdue_signal(&own.timeout, is_own_time ? elapsed : 0, timeout);
        if (own.trouble == DDPRT_TROUBLE_NONE && own.signal)
            own.trouble = DDPRT_TROUBLE_SIGNAL;
        if (own.trouble == DDPRT_TROUBLE_NONE && stalled && now > excused_until)
            own.trouble = DDPRT_TROUBLE_TIMEOUT;
        pthread_mutex_unlock(&lock);
        if (ddprt_failure_has_alarm())
            ddprt_failure_end_job(false, make_report);
        pthread_mutex_lock(&lock);
    }
    bool in_trouble = own.trouble != DDPRT_TROUBLE_NONE;
    pthread_mutex_unlock(&lock);
    if (in_trouble)
        ddprt_failure_end_job(true, make_report);
    return NULL;
}

ddprt_status ddprt_watchdog_start(MPI_Comm control, ddprt_comm *world) {
    DDPRT_TRY(ddprt_failure_prepare(control, world->group.rank, world->group.size));
    root = world->root;
    is_launched = control != MPI_COMM_NULL;
    is_running = true;
    if (pthread_create(&thread, NULL, watch, NULL) == 0)
        return DDPRT_OK;
    is_running = false;
    return ddprt_fail(DDPRT_ECOMM, "cannot start the watchdog's thread");
}

void ddprt_watchdog_stop(void) {
    pthread_mutex_lock(&lock);
    is_running = false;
    pthread_cond_signal(&wake_up);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
}

void ddprt_watchdog_end_job(ddprt_trouble trouble, const char *error) {
    pthread_mutex_lock(&lock);
    if (trouble > own.trouble) {
        own.trouble = trouble;
        snprintf(own.text, sizeof own.text, "%s", error);
    }
    bool has_watchdog = is_running;
    pthread_cond_signal(&wake_up);
    pthread_mutex_unlock(&lock);
    if (!has_watchdog) {
        ddprt_rank_report mine = make_report();
        ddprt_report_failure(&mine, 1);
        _exit(1);
    }
    for (;;)
        pause();
}

void ddprt_watchdog_abort(const char *message) {
    fflush(stdout);
    ddprt_watchdog_end_job(DDPRT_TROUBLE_ERROR, message);
}
