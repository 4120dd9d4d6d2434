/* Collectives that a device has been given and may not have finished. No call waits for them, so a thread of their own
 * notices when they end, fail or stick. */
#ifndef DDPRT_FLIGHTS_H
#define DDPRT_FLIGHTS_H

#include "comm/work.h"

typedef struct ddprt_flight {
    const ddprt_link *link;
    ddprt_mark *end;
    ddprt_label label;
    atomic_bool has_landed;
    atomic_int references;
    struct ddprt_flight *next;
} ddprt_flight;

/* For what has just been queued on the link's stream. The caller releases `*flight`. */
ddprt_status ddprt_flight_begin(ddprt_flight **flight, const ddprt_link *link, const ddprt_label *label);
void ddprt_flight_release(ddprt_flight *flight);

/* The collective that the device is at, if any, and since when. It asks the device nothing, so it cannot hang. */
bool ddprt_flights_oldest(ddprt_label *label, double *since);
void ddprt_flights_wait(void);
/* Ends the thread and the link's connections. */
void ddprt_flights_close(void);
/* Tells the device to drop its collectives, and gives that a moment. The process must then exit. */
void ddprt_flights_abort(void);

#endif
