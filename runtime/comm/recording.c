#include "comm/recording.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/comm.h"

/* Asking the kernel takes about a microsecond, so it is not asked about a shorter time than this. */
static const double LEAST_ASKED_SECONDS = 100e-6;

struct ddprt_recording {
    size_t references; /* its owner's, its root's, and one for each work that it has the start of */
    bool is_running, is_in_hooks, lacks_memory;

    int schedstat;        /* the thread's, or -1 */
    double since, queued; /* the clock, and the thread's time in all without a core, when they were last read */
    double hook_seconds;  /* since the last event */
    double program_seconds, program_seconds_in_events;

    int64_t starts, starts_before_step, starts_before_last_step;
    ddprt_recorded *events;
    ddprt_recorded_amounts *amounts;
    int count, room;
};

/* ---- The clocks ---- */

/* The time since the last call, less what the thread spent waiting for a core: a rank with a host to itself would not.
 */
static double lap(ddprt_recording *recording) {
    double now = ddprt_seconds(), seconds = now - recording->since;
    recording->since = now;
    char text[64] = "";
    if (seconds < LEAST_ASKED_SECONDS || pread(recording->schedstat, text, sizeof text - 1, 0) <= 0)
        return seconds;
    double before = recording->queued;
    recording->queued = 1e-9 * (double)strtoull(text + strcspn(text, " "), NULL, 10);
    return fmax(seconds - (recording->queued - before), 0);
}

static void count_time(ddprt_recording *recording) {
    if (recording->is_running)
        *(recording->is_in_hooks ? &recording->hook_seconds : &recording->program_seconds) += lap(recording);
}

void ddprt_recording_pause(ddprt_recording *recording) {
    if (!recording)
        return;
    count_time(recording);
    recording->is_running = false;
}

void ddprt_recording_resume(ddprt_recording *recording) {
    if (!recording)
        return;
    lap(recording);
    recording->is_running = true;
}

void ddprt_recording_set_in_hooks(ddprt_recording *recording, bool is_in_hooks) {
    count_time(recording);
    recording->is_in_hooks = is_in_hooks;
}

double ddprt_recording_program_seconds(ddprt_recording *recording) {
    count_time(recording);
    return recording->program_seconds;
}

void ddprt_recording_add_seconds(ddprt_recording *recording, double seconds) {
    count_time(recording);
    recording->program_seconds = fmax(recording->program_seconds + seconds, recording->program_seconds_in_events);
}

/* ---- Events ---- */

static bool make_room(ddprt_recording *recording) {
    if (recording->count < recording->room)
        return true;
    int room = 2 * recording->room + 32;
    ddprt_recorded *events = realloc(recording->events, room * sizeof *events);
    recording->events = events ? events : recording->events;
    ddprt_recorded_amounts *amounts = realloc(recording->amounts, room * sizeof *amounts);
    recording->amounts = amounts ? amounts : recording->amounts;
    if (events && amounts)
        recording->room = room;
    else
        recording->lacks_memory = true;
    return events && amounts;
}

/* The event takes the program's computing up to `program_seconds`. Returns its index, or -1 if there is no memory. */
static int add_at(ddprt_recording *recording, ddprt_recorded_kind kind, int64_t number, double program_seconds) {
    if (!make_room(recording))
        return -1;
    double more = fmax(program_seconds - recording->program_seconds_in_events, 0);
    int index = recording->count++;
    recording->events[index] = (ddprt_recorded){.kind = kind, .number = number, .is_in_hook = recording->is_in_hooks};
    recording->amounts[index] =
        (ddprt_recorded_amounts){.hook_seconds = recording->hook_seconds, .program_seconds = more};
    recording->hook_seconds = 0;
    recording->program_seconds_in_events += more;
    return index;
}

static int add(ddprt_recording *recording, ddprt_recorded_kind kind, int64_t number) {
    count_time(recording);
    return add_at(recording, kind, number, recording->is_in_hooks ? 0 : recording->program_seconds);
}

void ddprt_recording_begin_hook(ddprt_recording *recording, int bucket, double program_seconds_when_ready) {
    count_time(recording);
    add_at(recording, DDPRT_RECORDED_BUCKET, bucket, program_seconds_when_ready);
}

void ddprt_recording_join(ddprt_recording *recording) {
    add(recording, DDPRT_RECORDED_JOIN, 0);
}

/* It stops before a number, which could give every step a pattern of its own. */
static void copy_text(char *zeroed, size_t nbytes, const char *text) {
    size_t length = strcspn(text, "0123456789");
    memcpy(zeroed, text, length < nbytes ? length : nbytes - 1);
}

void ddprt_recording_note_start(ddprt_work *work) {
    ddprt_recording *recording = work->root->recording;
    if (!recording)
        return;
    const ddprt_call *call = &work->call;
    const ddprt_label *label = &work->label;
    work->recording = recording;
    work->recorded_number = ++recording->starts;
    recording->references++;
    int index = add(recording, DDPRT_RECORDED_START, recording->starts - recording->starts_before_step);
    if (index < 0)
        return;
    ddprt_recorded *event = &recording->events[index];
    event->comm = call->comm;
    event->wire = call->wire;
    event->is_checked = work->is_checked && call->kind != DDPRT_CALL_SENDRECV;
    event->is_on_device = label->device != NULL;
    event->suits_nccl = event->is_on_device && ddprt_call_suits_nccl(call);
    copy_text(event->call, sizeof event->call, ddprt_label_name(label));
    copy_text(event->purpose, sizeof event->purpose, label->is_overhead ? label->subject : "");
    ddprt_dtype arriving = label->received_dtype == DDPRT_F32 ? call->wire : label->received_dtype;
    recording->amounts[index].sent_nbytes = (double)label->payload_nbytes;
    recording->amounts[index].received_nbytes = (double)(call->received_count * ddprt_dtype_nbytes(arriving));
}

/* Only a collective's first wait can hold anything up. */
static void add_wait(ddprt_work *work, ddprt_recorded_kind kind) {
    ddprt_recording *recording = work->recording;
    if (!recording)
        return;
    add(recording, kind, work->recorded_number - recording->starts_before_step);
    work->recording = NULL;
    ddprt_recording_free(recording);
}

void ddprt_recording_note_wait(ddprt_work *work) {
    add_wait(work, DDPRT_RECORDED_WAIT);
}

void ddprt_work_record_suspension(ddprt_work *work) {
    if (work->recording && work->recording->is_in_hooks)
        add_wait(work, DDPRT_RECORDED_SUSPEND);
}

/* It gives up when the next step ends, or work that nobody waits for would keep its memory for ever. */
bool ddprt_recording_expects_wait(const ddprt_work *work) {
    const ddprt_recording *recording = work->recording;
    return recording && !work->is_waited_for && work->recorded_number > recording->starts_before_last_step;
}

ddprt_status ddprt_recording_end_step(const ddprt_recorded **events, const ddprt_recorded_amounts **amounts, int *count,
                                      ddprt_recording *recording) {
    add(recording, DDPRT_RECORDED_END, 0);
    *events = recording->events;
    *amounts = recording->amounts;
    *count = recording->count;
    recording->count = 0;
    recording->starts_before_last_step = recording->starts_before_step;
    recording->starts_before_step = recording->starts;
    return ddprt_expect_memory(!recording->lacks_memory);
}

/* ---- Ownership ---- */

ddprt_status ddprt_recording_new(ddprt_recording **recording) {
    *recording = calloc(1, sizeof **recording);
    DDPRT_TRY(ddprt_expect_memory(*recording));
    (*recording)->references = 1;
    (*recording)->schedstat = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    return DDPRT_OK;
}

void ddprt_recording_free(ddprt_recording *recording) {
    if (!recording || --recording->references > 0)
        return;
    if (recording->schedstat >= 0)
        close(recording->schedstat);
    free(recording->events);
    free(recording->amounts);
    free(recording);
}

void ddprt_comm_record(ddprt_comm *root, ddprt_recording *recording) {
    ddprt_recording *before = root->root->recording;
    root->root->recording = recording;
    if (recording)
        recording->references++;
    ddprt_recording_pause(before);
    ddprt_recording_free(before);
    ddprt_recording_resume(recording);
}

bool ddprt_comm_is_recording(const ddprt_comm *root, const ddprt_recording *recording) {
    return root->root->recording == recording;
}
