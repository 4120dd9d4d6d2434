#include "launcher/relay.h"

#include <errno.h>
#include <stdbool.h>
#include <unistd.h>

enum { MOST_CALLS = 64 }; /* in one copy, so that a rank that prints without end cannot keep us here */

static bool holds_text(const ddprt_relay *relay) {
    return relay->done < relay->nbytes && !relay->error;
}

struct pollfd ddprt_relay_awaited(const ddprt_relay *relay) {
    return holds_text(relay) ? (struct pollfd){.fd = relay->to, .events = POLLOUT}
                             : (struct pollfd){.fd = relay->from, .events = POLLIN};
}

static void read_text(ddprt_relay *relay) {
    ssize_t got = read(relay->from, relay->text, sizeof relay->text);
    relay->done = 0;
    relay->nbytes = got > 0 ? got : 0;
    if (got == 0 || (got < 0 && errno != EINTR))
        relay->from = -1;
}

static void write_text(ddprt_relay *relay) {
    ssize_t wrote = write(relay->to, relay->text + relay->done, relay->nbytes - relay->done);
    if (wrote >= 0)
        relay->done += wrote;
    else if (errno != EINTR && errno != EAGAIN)
        relay->error = errno;
}

void ddprt_relay_copy(ddprt_relay *relay) {
    for (int calls = 0; calls < MOST_CALLS; calls++) {
        struct pollfd awaited = ddprt_relay_awaited(relay);
        if (poll(&awaited, 1, 0) <= 0)
            return;
        if (holds_text(relay))
            write_text(relay);
        else
            read_text(relay);
    }
}
