#include "comm/queue.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "comm/pending.h"
#include "comm/recording.h"
#include "internal/comm.h"
#include "internal/timeline.h"

static const double NEGLECTED_SECONDS = 0.1;
enum { LEAST_STACK_NBYTES = 8 << 20 };

/* ---- The runner ---- */

static void append(ddprt_work_list *to, ddprt_work *work) {
    work->next_in_queue = NULL;
    *(to->first ? &to->last->next_in_queue : &to->first) = work;
    to->last = work;
}

static void note_progress(ddprt_root *root) {
    atomic_store_explicit(&root->last_progress, ddprt_seconds(), memory_order_relaxed);
}

void ddprt_transport_note_progress(const ddprt_call *call) {
    note_progress(call->comm->root);
}

void ddprt_queue_fail(ddprt_root *root, ddprt_status status, const ddprt_label *label) {
    if (root->status != DDPRT_OK)
        return;
    char call[DDPRT_TEXT_NBYTES], message[DDPRT_ERROR_NBYTES];
    ddprt_label_describe(call, label);
    ddprt_set_error("%s: %s", call, ddprt_last_error());
    snprintf(message, sizeof message, "%s", ddprt_last_error());
    if (root->transport.fail) /* an MPI job ends in there, so its program never sees the status */
        root->transport.fail(root->comm.group.context, message);
    memcpy(root->failure, message, sizeof message);
    root->status = status;
}

/* Returns whether the work is done. A failure fails the root. */
static bool advance(ddprt_work *work) {
    ddprt_root *root = work->root;
    bool done = false;
    ddprt_status status = root->status == DDPRT_OK ? ddprt_work_advance(&done, work) : DDPRT_OK;
    if (status != DDPRT_OK)
        ddprt_queue_fail(root, status, &work->label);
    if (!done)
        return false;
    if (!work->is_check)
        ddprt_timeline_add_work(work);
    ddprt_work_clean_up(work);
    return true;
}

/* Called with the lock. The program's thread may free the work as soon as it is done. */
static void complete(ddprt_work *work, ddprt_status status) {
    ddprt_root *root = work->root;
    work->status = status;
    work->done = true;
    pthread_cond_signal(&root->has_changed);
}

static void poll_unfinished(ddprt_root *root) {
    ddprt_work *work = root->unfinished.first;
    root->unfinished.first = NULL;
    for (ddprt_work *next; work; work = next) {
        next = work->next_in_queue;
        if (!advance(work)) {
            append(&root->unfinished, work);
            continue;
        }
        pthread_mutex_lock(&root->lock);
        complete(work, DDPRT_OK);
        pthread_mutex_unlock(&root->lock);
    }
}

/* `work` is the oldest that is not done. */
static void check_deadline(const ddprt_work *work) {
    ddprt_root *root = work->root;
    if (root->status != DDPRT_OK)
        return;
    if (root->is_closed)
        ddprt_queue_fail(root, ddprt_fail(DDPRT_ECOMM, "its communicator was freed"), &work->label);
    else if (ddprt_seconds() - root->last_progress > root->timeout)
        ddprt_queue_fail(root,
                         ddprt_fail(DDPRT_ECOMM, "no progress for %g seconds: another rank is stuck, or has ended",
                                    (double)root->timeout),
                         &work->label);
}

/* Open MPI moves data only inside its calls, so waiting means polling. While the program computes, polls are short and
 * rare, or they would take its core. While it waits, they are constant, until the wait has become a long one. */
static void rest(const ddprt_root *root, double since) {
    double idle = ddprt_seconds() - since;
    if (idle < 20e-6)
        return;
    if (root->awaited && idle < 20e-3)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

ddprt_status ddprt_transport_pause(const ddprt_call *call, double *since) {
    ddprt_root *root = call->comm->root;
    poll_unfinished(root);
    check_deadline(root->current);
    if (root->status != DDPRT_OK)
        return ddprt_fail(root->status, "%s", root->failure);
    if (*since == 0)
        *since = ddprt_seconds();
    rest(root, *since);
    return DDPRT_OK;
}

/* NCCL may search for its rings on the thread that connects it. Under `ulimit -s unlimited` a thread gets only 2 MB. */
static bool start_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    size_t nbytes = 0;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_getstacksize(&attributes, &nbytes);
    pthread_attr_setstacksize(&attributes, nbytes > LEAST_STACK_NBYTES ? nbytes : LEAST_STACK_NBYTES);
    bool has_started = pthread_create(thread, &attributes, body, argument) == 0;
    pthread_attr_destroy(&attributes);
    return has_started;
}

static void *run_next_stage(void *given) {
    ddprt_work *work = given;
    ddprt_status status = work->next_stage(work);
    if (status != DDPRT_OK)
        ddprt_queue_fail(work->root, status, &work->label);
    return NULL;
}

ddprt_status ddprt_queue_run_blocking(ddprt_work *work, ddprt_stage *stage) {
    pthread_t helper;
    work->next_stage = stage;
    if (!work->root->unfinished.first || !start_thread(&helper, run_next_stage, work))
        return stage(work);
    for (double since = 0; pthread_tryjoin_np(helper, NULL) != 0;)
        ddprt_transport_pause(&work->call, &since);
    return work->root->status;
}

static void fail_all(ddprt_root *root, ddprt_work_list *list) {
    for (ddprt_work *work = list->first, *next; work; work = next) {
        next = work->next_in_queue;
        ddprt_work_clean_up(work);
        complete(work, root->status);
    }
    list->first = NULL;
}

/* Takes a turn as the runner, and returns whether there is more that can start at once. Called with the lock. */
static bool run_once(ddprt_root *root) {
    root->has_runner = true;
    if (!root->current && root->queued.first) {
        root->current = root->queued.first;
        root->queued.first = root->current->next_in_queue;
        root->last_started = root->current->label;
        root->has_history = true;
        note_progress(root);
        root->current->started = root->last_progress;
    }
    ddprt_work *work = root->current;
    pthread_mutex_unlock(&root->lock);
    bool done = work && advance(work);
    poll_unfinished(root);
    if (work ? !done : root->unfinished.first != NULL)
        check_deadline(work ? work : root->unfinished.first);
    pthread_mutex_lock(&root->lock);
    if (work && (done || work->lets_later_start || root->status != DDPRT_OK)) {
        root->current = NULL;
        if (done)
            complete(work, DDPRT_OK);
        else
            append(&root->unfinished, work);
    }
    if (root->status != DDPRT_OK) {
        fail_all(root, &root->unfinished);
        fail_all(root, &root->queued);
    }
    root->has_unfinished = root->current || root->unfinished.first;
    root->has_runner = false;
    pthread_cond_signal(&root->has_changed);
    return !root->current && root->queued.first;
}

static void rest_unlocked(ddprt_root *root) {
    pthread_mutex_unlock(&root->lock);
    rest(root, root->last_progress);
    pthread_mutex_lock(&root->lock);
}

static bool has_work(const ddprt_root *root) {
    return root->queued.first || root->has_unfinished;
}

static void *run_in_background(void *given) {
    ddprt_root *root = given;
    pthread_mutex_lock(&root->lock);
    while (!root->is_closed) {
        if (root->has_runner || root->awaited || !has_work(root))
            pthread_cond_wait(&root->has_work, &root->lock);
        else if (!run_once(root) && root->has_unfinished)
            rest_unlocked(root);
    }
    pthread_mutex_unlock(&root->lock);
    return NULL;
}

/* ---- The program's thread ---- */

ddprt_status ddprt_queue_open(ddprt_root *root) {
    pthread_mutex_init(&root->lock, NULL);
    pthread_cond_init(&root->has_work, NULL);
    pthread_cond_init(&root->has_changed, NULL);
    root->has_thread = root->transport.may_block && root->comm.group.size > 1;
    if (root->has_thread && !start_thread(&root->thread, run_in_background, root))
        return ddprt_fail(DDPRT_ECOMM, "cannot start the communication thread");
    return DDPRT_OK;
}

/* Runs the queue until the work is done, or sooner until the flag `sooner`, unless that is NULL, is set. */
static void run_until(ddprt_work *work, const atomic_bool *sooner) {
    sooner = sooner ? sooner : &work->done;
    ddprt_root *root = work->root;
    ddprt_recording_pause(root->recording);
    pthread_mutex_lock(&root->lock);
    note_progress(root);
    double started = root->last_progress;
    root->awaited = work;
    /* This starts later work too, if the work is a send or a receive: its peer may be waiting for that first. */
    while (!work->done && !*sooner) {
        if (root->has_runner)
            pthread_cond_wait(&root->has_changed, &root->lock);
        else if (!run_once(root) && !work->done && !*sooner)
            rest_unlocked(root);
    }
    root->awaited = NULL;
    if (has_work(root))
        pthread_cond_signal(&root->has_work);
    pthread_mutex_unlock(&root->lock);
    ddprt_recording_resume(root->recording);
    ddprt_timeline_add("waiting", work->label.step, work->label.bucket, started);
}

/* Makes the caller's stream wait for the device's part of the work. The allocator then counts the work as that
 * stream's, so whoever gets its memory next is ordered after the communication stream too. */
static ddprt_status wait_on_stream(ddprt_work *work) {
    if (!work->pending || work->pending->is_done)
        return DDPRT_OK;
    DDPRT_TRY(work->stream->stream_wait_event(ddprt_device_stream(work->device), work->pending->end));
    ddprt_tensor *tensors[] = {work->sent, work->received, work->flag};
    for (int i = 0; i < 3; i++)
        if (tensors[i] && tensors[i]->device == work->device)
            ddprt_tensor_note_use(tensors[i], tensors[i] != work->sent);
    return DDPRT_OK;
}

/* Failed work keeps its tensors until somebody waits for it, so that using one of them reports the failure. */
static bool needs_its_tensors(const ddprt_work *work) {
    if (!work->done || ddprt_recording_expects_wait(work))
        return true;
    return !work->is_waited_for &&
           (work->status != DDPRT_OK || (work->pending && !ddprt_pending_is_done(work->pending)));
}

static void destroy(ddprt_work *work) {
    ddprt_pending_release(work->pending);
    ddprt_recording_free(work->recording);
    ddprt_root_release(work->root);
    free(work);
}

/* Releases the tensors of finished work. The program's thread does it, because the allocator belongs to that thread. */
static void reap(ddprt_root *root) {
    for (ddprt_work **link = &root->held; *link;) {
        ddprt_work *work = *link;
        if (needs_its_tensors(work)) {
            link = &work->next_held;
            continue;
        }
        *link = work->next_held;
        for (int i = 0; i < 3; i++)
            ddprt_hold_end(&work->holds[i]);
        work->sent = work->received = work->flag = NULL;
        work->is_held = false;
        if (work->is_abandoned)
            destroy(work);
    }
}

ddprt_status ddprt_work_wait(ddprt_work *work) {
    ddprt_root *root = work->root;
    ddprt_recording_note_wait(work);
    if (!work->done)
        run_until(work, NULL);
    DDPRT_TRY(wait_on_stream(work));
    ddprt_status status = work->status;
    work->is_waited_for = true;
    reap(root);
    return status == DDPRT_OK ? DDPRT_OK : ddprt_fail(status, "%s", root->failure);
}

static void hold(ddprt_work *work) {
    ddprt_root *root = work->root;
    ddprt_hold_begin(&work->holds[0], work->sent, false, ddprt_work_wait, work);
    ddprt_hold_begin(&work->holds[1], work->received, true, ddprt_work_wait, work);
    ddprt_hold_begin(&work->holds[2], work->flag, true, ddprt_work_wait, work);
    work->next_held = root->held;
    work->is_held = true;
    root->held = work;
    root->references++;
}

/* Whether no earlier work has yet to reach the communication stream. Work on the host alone may be passed. */
static bool is_first_on_device(ddprt_root *root) {
    pthread_mutex_lock(&root->lock);
    bool is_first = !(root->current && root->current->device);
    for (const ddprt_work *earlier = root->queued.first; earlier && is_first; earlier = earlier->next_in_queue)
        is_first = !earlier->device;
    pthread_mutex_unlock(&root->lock);
    return is_first;
}

/* See expected.h. A host's script makes NCCL calls of its own, which only the check keeps from meeting ours. */
static bool may_launch_at_once(ddprt_work *work) {
    ddprt_comm *comm = work->call.comm;
    if (!ddprt_work_may_use_nccl(work) || work->call.kind == DDPRT_CALL_SENDRECV || work->is_for_host)
        return false;
    bool is_expected = ddprt_expected_note(&comm->expected, &work->label);
    bool needs_check_for_flag = work->flag && work->flag->device != work->device;
    return is_expected && !needs_check_for_flag && is_first_on_device(work->root) && comm->route == DDPRT_ROUTE_NCCL;
}

/* Gives the work's check to the root's thread, as work of its own. Returns false if there is no memory for that. */
static bool queue_check(const ddprt_work *work) {
    ddprt_root *root = work->root;
    ddprt_work *check = calloc(1, sizeof *check);
    if (!check)
        return false;
    check->root = root;
    check->call = (ddprt_call){.kind = DDPRT_CALL_BARRIER, .comm = work->call.comm, .group = work->call.group};
    check->label = work->label;
    check->is_check = check->is_abandoned = true;
    check->next_stage = ddprt_stage_only_check;
    hold(check);
    pthread_mutex_lock(&root->lock);
    append(&root->queued, check);
    pthread_mutex_unlock(&root->lock);
    return true;
}

/* The root's thread is woken first: the launch may block, and the peers may wait for the work that this has passed. */
static void launch_at_once(ddprt_work *work) {
    pthread_mutex_lock(&work->root->lock);
    if (has_work(work->root))
        pthread_cond_signal(&work->root->has_work);
    pthread_mutex_unlock(&work->root->lock);
    work->started = ddprt_seconds();
    work->status = ddprt_work_launch_unchecked(work);
    if (work->status != DDPRT_OK)
        ddprt_queue_fail(work->root, work->status, &work->label);
    ddprt_timeline_add_work(work);
    ddprt_work_clean_up(work);
    work->done = true;
}

void ddprt_queue_add(ddprt_work *work) {
    ddprt_root *root = work->root;
    reap(root);
    hold(work);
    if (work->done)
        return;
    ddprt_recording_note_start(work);
    if (may_launch_at_once(work) && (!work->is_checked || queue_check(work))) {
        launch_at_once(work);
        return;
    }
    work->next_stage = ddprt_stage_begin;
    pthread_mutex_lock(&root->lock);
    append(&root->queued, work);
    /* NCCL matches calls by their order, and the host's program makes its own on this thread. So this one is launched
     * here and now, and `awaited` keeps the root's thread from taking it. */
    if (work->is_for_host)
        root->awaited = work;
    pthread_mutex_unlock(&root->lock);
    if (work->is_for_host)
        run_until(work, &work->has_left_nccl);
}

void ddprt_comm_poll(ddprt_comm *comm) {
    ddprt_root *root = comm->root;
    pthread_mutex_lock(&root->lock);
    if (root->has_thread && !root->has_runner)
        pthread_cond_signal(&root->has_work);
    for (bool goes_on = !root->has_thread && !root->has_runner; goes_on;)
        goes_on = run_once(root);
    pthread_mutex_unlock(&root->lock);
}

/* Between the ranks of one host a collective is only copying. With no core to spare, a second thread could hide none of
 * that behind backward, and would add the cost of switching. So such work is left until the program waits for it. */
bool ddprt_work_poll(ddprt_work *work) {
    if (work->done)
        return true;
    bool is_copying = work->root->job.shares_memory && !work->device && work->call.kind != DDPRT_CALL_SENDRECV;
    if (!is_copying || ddprt_threads_leave_a_core())
        ddprt_comm_poll(&work->root->comm);
    return work->done;
}

bool ddprt_work_is_known_finite(const ddprt_work *work) {
    return work->done && work->status == DDPRT_OK && work->finite_count == work->call.received_count;
}

ddprt_comm *ddprt_work_group(const ddprt_work *work) {
    return work->done && work->status == DDPRT_OK ? work->split : NULL;
}

void ddprt_work_free(ddprt_work *work) {
    if (work && work->is_held)
        work->is_abandoned = true;
    else if (work)
        destroy(work);
}

ddprt_status ddprt_queue_wait_for_all(ddprt_root *root) {
    while (root->held)
        DDPRT_TRY(ddprt_work_wait(root->held));
    return DDPRT_OK;
}

void ddprt_queue_close(ddprt_root *root) {
    pthread_mutex_lock(&root->lock);
    root->is_closed = true;
    pthread_cond_signal(&root->has_work);
    pthread_mutex_unlock(&root->lock);
    if (root->has_thread)
        pthread_join(root->thread, NULL);
    root->has_thread = false;
    for (ddprt_work *work = root->held; work; work = work->next_held)
        if (!work->done)
            check_deadline(work);
    ddprt_comm_poll(&root->comm);
    for (ddprt_work *work = root->held; work; work = work->next_held) {
        if (work->is_for_host) /* the host goes on, and will reuse the memory */
            wait_on_stream(work);
        work->is_waited_for = true;
    }
    reap(root);
}

ddprt_queue_state ddprt_queue_inspect(ddprt_root *root) {
    pthread_mutex_lock(&root->lock);
    const ddprt_work *waited_for = root->current ? root->current : root->awaited;
    ddprt_queue_state state = {.is_waiting = waited_for != NULL,
                               .has_label = root->has_history || waited_for,
                               .waiting_since = root->last_progress,
                               .label = waited_for ? waited_for->label : root->last_started};
    if (root->queued.first && !root->has_runner && ddprt_seconds() - root->last_progress > NEGLECTED_SECONDS)
        pthread_cond_signal(&root->has_work);
    pthread_mutex_unlock(&root->lock);
    ddprt_label launched;
    double since;
    if (!root->has_mismatch && ddprt_pending_oldest(&launched, &since) &&
        (!state.is_waiting || since < state.waiting_since))
        state = (ddprt_queue_state){
            .is_waiting = true, .is_on_device = true, .has_label = true, .waiting_since = since, .label = launched};
    return state;
}
