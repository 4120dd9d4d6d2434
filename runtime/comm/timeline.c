/* Spans become text at once, in a buffer of a fixed size. printf would cost several times as much. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "comm/work.h"
#include "internal/timeline.h"

/* Each bucket has a track for the program's spans, and then more for collectives, which may overlap and not nest. */
enum { TRACKS = 64, MOST_NAME_NBYTES = 128, MOST_EVENT_NBYTES = 1024 + 6 * (MOST_NAME_NBYTES + DDPRT_SITE_NBYTES) };

typedef struct {
    double ends[TRACKS]; /* of each track's last span; 0 if it has none */
} tracks;

static atomic_bool is_open;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Under the lock. */
static char *first, *next, *limit;
static tracks *buckets;
static int bucket_count, process;
static double zero;
static size_t dropped;

static inline void put(const char *text) {
    size_t nbytes = strlen(text);
    memcpy(next, text, nbytes + 1);
    next += nbytes;
}

static void put_number(uint64_t number, int least_digits) {
    char digits[20];
    int count = 0;
    for (; number || count < least_digits; number /= 10)
        digits[count++] = (char)('0' + number % 10);
    while (count)
        *next++ = digits[--count];
}

static void put_microseconds(uint64_t nanoseconds) {
    put_number(nanoseconds / 1000, 1);
    put(".");
    put_number(nanoseconds % 1000, 3);
}

/* The length of the UTF-8 sequence of several bytes at `text`, or 0 if there is no well-formed one. */
static int sequence_nbytes(const unsigned char *text) {
    int nbytes = text[0] < 0xC2 || text[0] > 0xF4 ? 0 : text[0] < 0xE0 ? 2 : text[0] < 0xF0 ? 3 : 4;
    unsigned low = text[0] == 0xE0 ? 0xA0 : text[0] == 0xF0 ? 0x90 : 0x80;
    unsigned high = text[0] == 0xED ? 0x9F : text[0] == 0xF4 ? 0x8F : 0xBF;
    for (int i = 1; i < nbytes; i++, low = 0x80, high = 0xBF)
        if (text[i] < low || text[i] > high)
            return 0;
    return nbytes;
}

static void put_string(const char *text, size_t most_nbytes) {
    put("\"");
    for (const unsigned char *at = (const unsigned char *)text, *end = at + strnlen(text, most_nbytes); at < end;) {
        int nbytes = *at < ' ' ? 0 : *at < 0x80 ? 1 : sequence_nbytes(at);
        if (*at == '"' || *at == '\\')
            put("\\");
        if (nbytes == 0) {
            put("\\ufffd");
            at++;
        }
        while (nbytes--)
            *next++ = (char)*at++;
    }
    put("\"");
}

static void begin_event(int bucket, int track) {
    put(",\n{\"pid\":");
    put_number(process, 1);
    put(",\"tid\":");
    put_number((uint64_t)bucket * TRACKS + track + 1, 1);
}

static void name_track(int bucket, int track) {
    begin_event(bucket, track);
    put(",\"ph\":\"M\",\"name\":\"thread_name\",\"args\":{\"name\":\"");
    put(bucket ? "bucket " : "step");
    if (bucket)
        put_number(bucket, 1);
    put(track ? ": collectives\"}}" : "\"}}");
}

static bool has_room(int bucket) {
    if (limit - next < MOST_EVENT_NBYTES)
        return false;
    if (bucket < bucket_count)
        return true;
    tracks *more = realloc(buckets, (bucket + 1) * sizeof *more);
    if (!more)
        return false;
    memset(more + bucket_count, 0, (bucket + 1 - bucket_count) * sizeof *more);
    buckets = more;
    bucket_count = bucket + 1;
    return true;
}

static uint64_t nanoseconds_at(double seconds) {
    return seconds > zero ? (uint64_t)(1e9 * (seconds - zero)) : 0;
}

/* Leaves the span and its args open. Returns false if it is dropped. */
static bool begin_span(const char *name, int bucket, int64_t step, double started, bool is_collective) {
    int track = has_room(bucket) ? is_collective : TRACKS;
    while (is_collective && track < TRACKS && buckets[bucket].ends[track] > started)
        track++;
    if (track == TRACKS) {
        dropped++;
        return false;
    }
    if (buckets[bucket].ends[track] == 0)
        name_track(bucket, track);
    double now = buckets[bucket].ends[track] = ddprt_seconds();
    begin_event(bucket, track);
    put(",\"ph\":\"X\",\"name\":");
    put_string(name, MOST_NAME_NBYTES);
    put(",\"ts\":");
    put_microseconds(nanoseconds_at(started));
    put(",\"dur\":");
    put_microseconds(nanoseconds_at(now) - nanoseconds_at(started));
    put(",\"args\":{\"step\":");
    put_number(step, 1);
    if (bucket) {
        put(",\"bucket\":");
        put_number(bucket, 1);
    }
    return true;
}

void ddprt_timeline_add(const char *name, int64_t step, int bucket, double started) {
    if (!is_open || bucket < 0)
        return;
    pthread_mutex_lock(&lock);
    if (is_open && begin_span(name, bucket, step, started, false))
        put("}}");
    pthread_mutex_unlock(&lock);
}

void ddprt_timeline_add_work(const ddprt_work *work) {
    if (!is_open || work->label.bucket < 0)
        return;
    const ddprt_label *label = &work->label;
    const char *name = label->is_overhead ? label->subject : ddprt_label_name(label);
    pthread_mutex_lock(&lock);
    if (is_open && begin_span(name, label->bucket, label->step, work->started, true)) {
        put(",\"bytes\":");
        put_number(label->payload_nbytes, 1);
        if (*label->site && !label->is_overhead) {
            put(",\"line\":");
            put_string(label->site, DDPRT_SITE_NBYTES);
        }
        put(label->is_overhead ? "},\"cat\":\"overhead\"}" : "},\"cat\":\"collective\"}");
    }
    pthread_mutex_unlock(&lock);
}

ddprt_status ddprt_timeline_open(int rank, double origin, size_t most_nbytes) {
    if (is_open || most_nbytes < MOST_EVENT_NBYTES)
        return ddprt_fail(DDPRT_EINVAL, "there can be one timeline, of at least %d bytes", MOST_EVENT_NBYTES);
    char *text = malloc(most_nbytes);
    DDPRT_TRY(ddprt_expect_memory(text));
    pthread_mutex_lock(&lock);
    first = next = text;
    limit = text + most_nbytes;
    process = rank + 1; /* Perfetto takes 0 for the kernel's idle task */
    zero = origin;
    dropped = 0;
    begin_event(0, 0);
    put(",\"ph\":\"M\",\"name\":\"process_name\",\"args\":{\"name\":\"rank ");
    put_number(rank, 1);
    put("\"}}");
    is_open = true;
    pthread_mutex_unlock(&lock);
    return DDPRT_OK;
}

size_t ddprt_timeline_close(void) {
    pthread_mutex_lock(&lock);
    is_open = false;
    free(first);
    free(buckets);
    first = next = limit = NULL;
    buckets = NULL;
    bucket_count = 0;
    size_t count = dropped;
    pthread_mutex_unlock(&lock);
    return count;
}

size_t ddprt_timeline_nbytes(void) {
    pthread_mutex_lock(&lock);
    size_t nbytes = next - first;
    pthread_mutex_unlock(&lock);
    return nbytes;
}

void ddprt_timeline_take(void *text, size_t nbytes) {
    pthread_mutex_lock(&lock);
    nbytes = ddprt_least(nbytes, next - first);
    if (nbytes) {
        memcpy(text, first, nbytes);
        next -= nbytes;
        memmove(first, first + nbytes, next - first);
    }
    pthread_mutex_unlock(&lock);
}
