#include "comm/queue.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "comm/flights.h"
#include "comm/timeline.h"
#include "device/threads.h"
#include "internal/job.h"
#include "job/watchdog.h"
#include "tensor/tensor.h"

typedef struct {
    ddprt_work *first, *last;
} list;

static const double NEGLECTED_SECONDS = 0.1;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_changed = PTHREAD_COND_INITIALIZER;
static pthread_t background;

/* Under the lock. One thread at a time is the runner, which alone calls transports, or has that done aside. */
static list queued;
static bool is_open, has_runner, has_unfinished, has_history;
static const ddprt_work *starting;
static ddprt_label last_started;

static list unfinished;               /* the runner's: started, and being polled */
static ddprt_work *held;              /* the program's: work that still holds its tensors */
static _Atomic(ddprt_work *) awaited; /* what the program waits for */
static _Atomic double last_progress;

static void append(list *to, ddprt_work *work) {
    work->next_in_queue = NULL;
    *(to->first ? &to->last->next_in_queue : &to->first) = work;
    to->last = work;
}

void ddprt_queue_note_progress(void) {
    atomic_store_explicit(&last_progress, ddprt_seconds(), memory_order_relaxed);
}

static void poll_unfinished(void) {
    ddprt_work *work = unfinished.first;
    unfinished.first = NULL;
    for (ddprt_work *next; work; work = next) {
        next = work->next_in_queue;
        bool done = false;
        ddprt_label_end_job_unless_ok(work->transport->poll(&done, &work->call), &work->label);
        if (!done) {
            append(&unfinished, work);
            continue;
        }
        ddprt_queue_note_progress();
        ddprt_timeline_add_work(work);
        pthread_mutex_lock(&lock);
        work->done = true;
        pthread_cond_signal(&has_changed);
        pthread_mutex_unlock(&lock);
    }
}

/* Open MPI moves data only inside its calls, so waiting means polling. While the program computes, polls are short and
 * rare, or they would take its core. While it waits, they are constant, until the wait has become a long one. */
static void rest(double *since) {
    double now = ddprt_seconds();
    if (*since == 0)
        *since = now;
    if (now - *since < 20e-6)
        return;
    if (awaited && now - *since < 20e-3)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

void ddprt_queue_pause(double *since) {
    poll_unfinished();
    rest(since);
}

static void *start_aside(void *given) {
    ddprt_work *work = given;
    ddprt_label_end_job_unless_ok(work->transport->start(&work->call), &work->label);
    return NULL;
}

ddprt_status ddprt_queue_start_blocking(ddprt_work *work) {
    pthread_t starter;
    if (!unfinished.first || pthread_create(&starter, NULL, start_aside, work) != 0)
        return work->transport->start(&work->call);
    for (double since = 0; pthread_tryjoin_np(starter, NULL) != 0;)
        ddprt_queue_pause(&since);
    return DDPRT_OK;
}

/* Takes a turn as the runner. The lock is held on the way in and out. */
static void run_once(void) {
    has_runner = true;
    ddprt_work *work = queued.first;
    if (work) {
        queued.first = work->next_in_queue;
        starting = work;
        last_started = work->label;
        has_history = true;
        ddprt_queue_note_progress();
        work->started = last_progress;
    }
    pthread_mutex_unlock(&lock);
    if (work) {
        ddprt_label_end_job_unless_ok(ddprt_work_start(work), &work->label);
        append(&unfinished, work);
        pthread_mutex_lock(&lock);
        starting = NULL;
        pthread_mutex_unlock(&lock);
    }
    poll_unfinished();
    pthread_mutex_lock(&lock);
    has_unfinished = unfinished.first != NULL;
    has_runner = false;
    pthread_cond_signal(&has_changed);
}

static void rest_unlocked(double *since) {
    pthread_mutex_unlock(&lock);
    rest(since);
    pthread_mutex_lock(&lock);
}

static void *run_in_background(void *unused) {
    double idle_since = 0;
    pthread_mutex_lock(&lock);
    while (is_open) {
        if (has_runner || awaited || (!queued.first && !has_unfinished)) {
            pthread_cond_wait(&has_work, &lock);
            continue;
        }
        if (queued.first)
            idle_since = 0;
        run_once();
        if (!queued.first && has_unfinished)
            rest_unlocked(&idle_since);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

ddprt_status ddprt_queue_open(void) {
    is_open = true;
    if (pthread_create(&background, NULL, run_in_background, NULL) != 0)
        return ddprt_fail(DDPRT_ECOMM, "cannot start the communication thread");
    return DDPRT_OK;
}

void ddprt_queue_close(void) {
    ddprt_queue_wait_for_all();
    pthread_mutex_lock(&lock);
    is_open = false;
    pthread_cond_signal(&has_work);
    pthread_mutex_unlock(&lock);
    pthread_join(background, NULL);
}

static void run_until_done(ddprt_work *work) {
    double idle_since = 0;
    pthread_mutex_lock(&lock);
    ddprt_queue_note_progress();
    double started = last_progress;
    awaited = work;
    while (!work->done) {
        if (has_runner) {
            pthread_cond_wait(&has_changed, &lock);
            continue;
        }
        run_once(); /* later work too, if this is a send or a receive: its peer may be waiting for that first */
        if (!work->done && !queued.first)
            rest_unlocked(&idle_since);
    }
    awaited = NULL;
    if (queued.first || has_unfinished)
        pthread_cond_signal(&has_work);
    pthread_mutex_unlock(&lock);
    ddprt_timeline_add("waiting", ddprt_watchdog_position()->step, ddprt_watchdog_position()->bucket, started);
}

static void let_go(ddprt_tensor **tensor) {
    if (*tensor)
        (*tensor)->storage->collectives--;
    ddprt_tensor_free(*tensor);
    *tensor = NULL;
}

/* Has the caller's lane wait for the work's flight. From then on the work counts as that lane's, in the allocator too:
 * whoever gets its memory next is ordered after the lane, and so after the link's stream. */
static ddprt_status follow(ddprt_work *work) {
    ddprt_flight *flight = work->call.flight;
    if (!flight || flight->has_landed)
        return DDPRT_OK;
    DDPRT_TRY(flight->link->wait_event(ddprt_device_stream(work->device), flight->end));
    ddprt_tensor *tensors[] = {work->sent, work->received, work->flag};
    for (int i = 0; i < 3; i++)
        if (tensors[i] && tensors[i]->device == work->device && tensors[i]->storage->block)
            tensors[i]->storage->block->streams |= 1U << work->device->current;
    work->is_followed = true;
    return DDPRT_OK;
}

static ddprt_status finish(ddprt_work *work) {
    if (!work->done)
        run_until_done(work);
    return follow(work);
}

static bool needs_its_tensors(const ddprt_work *work) {
    return !work->done || (work->call.flight && !work->is_followed && !work->call.flight->has_landed);
}

static void destroy(ddprt_work *work) {
    ddprt_flight_release(work->call.flight);
    free(work);
}

/* Releases the tensors of finished work, on the program's thread, to which the allocator belongs. */
static void reap(void) {
    for (ddprt_work **link = &held; *link;) {
        ddprt_work *work = *link;
        if (needs_its_tensors(work)) {
            link = &work->next_held;
            continue;
        }
        *link = work->next_held;
        work->is_held = false;
        let_go(&work->sent);
        let_go(&work->received);
        let_go(&work->flag);
        if (work->abandoned)
            destroy(work);
    }
}

void ddprt_queue_add(ddprt_work *work) {
    reap();
    ddprt_tensor *tensors[] = {work->sent, work->received, work->flag};
    for (int i = 0; i < 3; i++)
        if (tensors[i])
            tensors[i]->storage->collectives++;
    work->next_held = held;
    work->is_held = true;
    held = work;
    if (work->done)
        return;
    pthread_mutex_lock(&lock);
    append(&queued, work);
    pthread_mutex_unlock(&lock);
}

/* Between the ranks of one host a collective is only copying. With no core to spare, a second thread could hide none of
 * that behind backward, and would add the cost of switching; so it is left until the program waits for it. */
bool ddprt_work_poll(ddprt_work *work) {
    if (work->done)
        return true;
    if (work->is_all_computing && !ddprt_threads_leave_a_core())
        return false;
    pthread_mutex_lock(&lock);
    if (!has_runner)
        pthread_cond_signal(&has_work);
    pthread_mutex_unlock(&lock);
    return false;
}

ddprt_status ddprt_work_wait(ddprt_work *work) {
    DDPRT_TRY(finish(work));
    reap();
    return DDPRT_OK;
}

bool ddprt_work_is_known_finite(const ddprt_work *work) {
    return work->done && work->finite_count == work->call.received_count;
}

void ddprt_work_free(ddprt_work *work) {
    if (work && work->is_held)
        work->abandoned = true;
    else if (work)
        destroy(work);
}

static bool touches(const ddprt_tensor *in_flight, const ddprt_tensor *tensor) {
    return in_flight && in_flight->storage == tensor->storage && ddprt_tensor_overlaps(in_flight, tensor);
}

/* With a NULL tensor, waits for everything. */
ddprt_status ddprt_queue_wait_for_tensor(const ddprt_tensor *tensor, bool writing) {
    for (ddprt_work *work = held; work; work = work->next_held)
        if (needs_its_tensors(work) && (!tensor || touches(work->received, tensor) || touches(work->flag, tensor) ||
                                        (writing && touches(work->sent, tensor))))
            DDPRT_TRY(finish(work));
    reap();
    return DDPRT_OK;
}

ddprt_status ddprt_queue_wait_for_all(void) {
    return ddprt_queue_wait_for_tensor(NULL, true);
}

ddprt_queue_state ddprt_queue_inspect(void) {
    pthread_mutex_lock(&lock);
    const ddprt_work *waited_for = starting ? starting : awaited;
    ddprt_queue_state state = {.is_waiting = waited_for != NULL,
                               .has_label = has_history || waited_for,
                               .waiting_since = last_progress,
                               .label = waited_for ? waited_for->label : last_started};
    if (queued.first && !has_runner && ddprt_seconds() - last_progress > NEGLECTED_SECONDS)
        pthread_cond_signal(&has_work);
    pthread_mutex_unlock(&lock);
    ddprt_label flying;
    double since;
    if (ddprt_flights_oldest(&flying, &since) && (!state.is_waiting || since < state.waiting_since))
        state = (ddprt_queue_state){
            .is_waiting = true, .is_on_device = true, .has_label = true, .waiting_since = since, .label = flying};
    return state;
}
