/* A rank in trouble raises the alarm on all the others. Then each testifies to rank 0, which prints one message and
 * aborts. If that has not happened in time, rank 0 is itself gone, and they turn to rank 1, and so on. */
#include "comm/watchdog.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "comm/flights.h"
#include "comm/logbook.h"
#include "comm/queue.h"
#include "error.h"

enum { TAG_ALARM, TAG_TESTIMONY };

static const double TICK = 0.02;
static const double GRACE = 0.15;  /* for ranks that are about to meet the same error */
static const double HEARING = 2.0; /* until a silent rank is reported as that */
static const double TURN = 3.5;    /* until the next rank takes over */

static MPI_Comm control;
static int my_rank, rank_count = 1;
static pthread_t thread;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t roused = PTHREAD_COND_INITIALIZER;

/* Under the lock. */
static bool is_running;
static double timeout = 300, activity_since;
static char activity[DDPRT_SITE_NBYTES];
static ddprt_position position;
static ddprt_testimony own;

ddprt_status ddprt_job_set_timeout(double seconds) {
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

static void keep_text(char kept[DDPRT_SITE_NBYTES], const char *text) {
    size_t length = text ? strlen(text) : 0, skipped = length < DDPRT_SITE_NBYTES ? 0 : length - DDPRT_SITE_NBYTES + 1;
    memcpy(kept, text ? text + skipped : "", length - skipped + 1); /* of a long path, the end says most */
}

void ddprt_job_set_site(const char *file_and_line) {
    keep_text(position.site, file_and_line);
    ddprt_logbook_write(position.site);
}

const ddprt_position *ddprt_watchdog_position(void) {
    return &position;
}

void ddprt_job_watch(const char *what) {
    pthread_mutex_lock(&lock);
    keep_text(activity, what);
    if (what)
        activity_since = ddprt_seconds();
    pthread_mutex_unlock(&lock);
}

static void sleep_for(double seconds) {
    nanosleep(&(struct timespec){.tv_sec = (time_t)seconds, .tv_nsec = (long)(seconds * 1e9) % 1000000000}, NULL);
}

static ddprt_testimony testify(void) {
    ddprt_queue_state queue = ddprt_queue_inspect();
    char call[DDPRT_TEXT_NBYTES] = "", when[64];
    if (queue.has_label)
        ddprt_label_describe(call, &queue.label);
    pthread_mutex_lock(&lock);
    ddprt_testimony testimony = own;
    ddprt_position_describe(when, sizeof when, &position);
    if (own.trouble != DDPRT_TROUBLE_ERROR && queue.is_waiting)
        snprintf(testimony.text, sizeof testimony.text, "%s %s",
                 queue.is_on_device ? "its GPU has not finished" : "is at", call);
    else if (own.trouble != DDPRT_TROUBLE_ERROR)
        snprintf(testimony.text, sizeof testimony.text, "is %s%s%s%s%s",
                 *activity ? "still in " : "not in a collective", activity, when,
                 *call ? "; its last collective was " : "", call);
    testimony.timeout = timeout;
    pthread_mutex_unlock(&lock);
    testimony.answered = true;
    return testimony;
}

static bool has_arrived(int tag, int *from) {
    int arrived = 0;
    MPI_Status status;
    if (rank_count > 1)
        MPI_Iprobe(MPI_ANY_SOURCE, tag, control, &arrived, &status);
    if (arrived && from)
        *from = status.MPI_SOURCE;
    return arrived;
}

static void send_and_forget(const void *data, int nbytes, int to, int tag) {
    MPI_Request request;
    if (MPI_Isend(data, nbytes, MPI_BYTE, to, tag, control, &request) == MPI_SUCCESS)
        MPI_Request_free(&request);
}

/* Messages move only inside MPI calls. */
static void keep_polling(double seconds) {
    for (double end = ddprt_seconds() + seconds; ddprt_seconds() < end; sleep_for(0.002))
        has_arrived(TAG_ALARM, NULL);
}

/* Open MPI 4 follows an abort with a notice that buries the message. Its setting for that would also hide why MPI
 * could not start, and cannot be changed later through MPI. */
static void silence_mpi(void) {
    bool *is_quiet = dlsym(RTLD_DEFAULT, "orte_execute_quiet");
    if (is_quiet)
        *is_quiet = true;
}

_Noreturn static void hear_and_abort(const ddprt_testimony *mine) {
    ddprt_testimony *all = calloc(rank_count, sizeof *all);
    double end = ddprt_seconds() + HEARING;
    for (int heard = 1, from; all && heard < rank_count && ddprt_seconds() < end;)
        if (has_arrived(TAG_TESTIMONY, &from))
            heard += MPI_Recv(&all[from], sizeof *all, MPI_BYTE, from, TAG_TESTIMONY, control, MPI_STATUS_IGNORE) ==
                     MPI_SUCCESS;
        else
            sleep_for(0.002);
    if (all)
        all[my_rank] = *mine;
    ddprt_report_failure(all ? all : mine, all ? rank_count : 1);
    if (rank_count > 1) {
        ddprt_flights_abort();
        sleep_for(0.05); /* for mpirun to pass the message on */
        silence_mpi();
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    _exit(1);
}

_Noreturn static void hold_inquiry(bool raise_alarm) {
    alarm(20); /* in case MPI itself is stuck */
    for (int rank = 0; raise_alarm && rank < rank_count; rank++)
        if (rank != my_rank)
            send_and_forget(NULL, 0, rank, TAG_ALARM);
    if (rank_count > 1)
        keep_polling(GRACE);
    ddprt_testimony mine = testify();
    for (int judge = 0; judge != my_rank; judge++) {
        send_and_forget(&mine, sizeof mine, judge, TAG_TESTIMONY);
        keep_polling(TURN);
    }
    hear_and_abort(&mine);
}

static void *watch(void *unused) {
    pid_t launcher = getppid();
    double excused_until = 0;
    pthread_mutex_lock(&lock);
    while (is_running && own.trouble == DDPRT_TROUBLE_NONE) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += (long)(TICK * 1e9);
        until = (struct timespec){until.tv_sec + until.tv_nsec / 1000000000, until.tv_nsec % 1000000000};
        double slept_at = ddprt_seconds();
        pthread_cond_timedwait(&roused, &lock, &until);
        double now = ddprt_seconds();
        if (now - slept_at > 1) /* the job was suspended, which is no stall */
            excused_until = now + timeout;
        ddprt_queue_state queue = ddprt_queue_inspect();
        if (rank_count > 1 && getppid() != launcher)
            _exit(1);
        bool stalled =
            queue.is_waiting ? now - queue.waiting_since > timeout : *activity && now - activity_since > timeout;
        if (own.trouble == DDPRT_TROUBLE_NONE && stalled && now > excused_until)
            own.trouble = DDPRT_TROUBLE_TIMEOUT;
        pthread_mutex_unlock(&lock);
        if (has_arrived(TAG_ALARM, NULL))
            hold_inquiry(false);
        pthread_mutex_lock(&lock);
    }
    bool in_trouble = own.trouble != DDPRT_TROUBLE_NONE;
    pthread_mutex_unlock(&lock);
    if (in_trouble)
        hold_inquiry(true);
    return NULL;
}

ddprt_status ddprt_watchdog_start(MPI_Comm own_communicator, int rank, int size) {
    control = own_communicator;
    my_rank = rank;
    rank_count = size;
    is_running = true;
    if (pthread_create(&thread, NULL, watch, NULL) == 0)
        return DDPRT_OK;
    is_running = false;
    return ddprt_fail(DDPRT_ECOMM, "cannot start the watchdog's thread");
}

void ddprt_watchdog_stop(void) {
    pthread_mutex_lock(&lock);
    is_running = false;
    pthread_cond_signal(&roused);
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
    pthread_cond_signal(&roused);
    pthread_mutex_unlock(&lock);
    if (!has_watchdog) {
        ddprt_testimony mine = testify();
        ddprt_report_failure(&mine, 1);
        _exit(1);
    }
    for (;;)
        pause();
}

void ddprt_job_abort(const char *message) {
    fflush(stdout);
    ddprt_watchdog_end_job(DDPRT_TROUBLE_ERROR, message);
}
