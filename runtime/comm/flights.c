#include "comm/flights.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "error.h"

static const struct timespec TICK = {.tv_nsec = 10000000};

static pthread_t monitor;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_changed = PTHREAD_COND_INITIALIZER;

/* Under the lock. They share a stream, so they land in order. */
static const ddprt_link *watched; /* NULL while there is no monitor */
static ddprt_flight *first, *last;
static double first_since;

void ddprt_flight_release(ddprt_flight *flight) {
    if (!flight || atomic_fetch_sub(&flight->references, 1) > 1)
        return;
    flight->link->forget(flight->end);
    free(flight);
}

static bool has_landed(const ddprt_flight *flight) {
    bool reached = false;
    ddprt_status status = flight->link->is_reached(&reached, flight->end);
    if (status == DDPRT_OK && !reached) /* a connection's failure is not that of a collective that has ended */
        status = flight->link->check();
    ddprt_label_end_job_unless_ok(status, &flight->label);
    return reached;
}

static void *watch(void *unused) {
    pthread_mutex_lock(&lock);
    for (bool is_behind = false; watched;) {
        ddprt_flight *flight = first;
        if (!flight) {
            is_behind = false;
            pthread_cond_wait(&has_changed, &lock);
            continue;
        }
        pthread_mutex_unlock(&lock);
        if (!is_behind)
            nanosleep(&TICK, NULL);
        is_behind = has_landed(flight);
        pthread_mutex_lock(&lock);
        if (!is_behind)
            continue;
        first = flight->next;
        first_since = ddprt_seconds();
        flight->has_landed = true;
        pthread_cond_broadcast(&has_changed);
        pthread_mutex_unlock(&lock);
        ddprt_flight_release(flight);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

ddprt_status ddprt_flight_begin(ddprt_flight **flight, const ddprt_link *link, const ddprt_label *label) {
    ddprt_mark *end;
    DDPRT_TRY(link->mark(&end, NULL));
    *flight = malloc(sizeof **flight);
    if (!*flight)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    **flight = (ddprt_flight){.link = link, .end = end, .label = *label, .references = 2};
    pthread_mutex_lock(&lock);
    if (!first) {
        first_since = ddprt_seconds();
        pthread_cond_broadcast(&has_changed);
    }
    *(first ? &last->next : &first) = *flight;
    last = *flight;
    bool is_watched = watched || pthread_create(&monitor, NULL, watch, NULL) == 0;
    watched = link;
    pthread_mutex_unlock(&lock);
    return is_watched ? DDPRT_OK : ddprt_fail(DDPRT_ECOMM, "cannot start the thread that watches the device");
}

bool ddprt_flights_oldest(ddprt_label *label, double *since) {
    pthread_mutex_lock(&lock);
    bool any = first != NULL;
    if (any) {
        *label = first->label;
        *since = first_since;
    }
    pthread_mutex_unlock(&lock);
    return any;
}

void ddprt_flights_wait(void) {
    pthread_mutex_lock(&lock);
    while (first)
        pthread_cond_wait(&has_changed, &lock);
    pthread_mutex_unlock(&lock);
}

static const ddprt_link *stop_watching(void) {
    pthread_mutex_lock(&lock);
    const ddprt_link *link = watched;
    watched = NULL;
    pthread_cond_broadcast(&has_changed);
    pthread_mutex_unlock(&lock);
    return link;
}

void ddprt_flights_close(void) {
    const ddprt_link *link = stop_watching();
    if (!link)
        return;
    pthread_join(monitor, NULL);
    link->disconnect(false);
}

static void *abort_link(void *link) {
    ((const ddprt_link *)link)->disconnect(true);
    return NULL;
}

void ddprt_flights_abort(void) {
    const ddprt_link *link = stop_watching();
    pthread_t aborter;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += 500000000;
    deadline = (struct timespec){deadline.tv_sec + deadline.tv_nsec / 1000000000, deadline.tv_nsec % 1000000000};
    if (link && pthread_create(&aborter, NULL, abort_link, (void *)link) == 0)
        pthread_timedjoin_np(aborter, NULL, &deadline);
}
