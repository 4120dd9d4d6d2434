#include "job/output.h"

#include <errno.h>
#include <stdbool.h>
#include <unistd.h>

enum { MOST_CALLS = 64 };

static bool holds_text(const ddprt_output *output) {
    return output->done < output->nbytes && !output->error;
}

struct pollfd ddprt_output_awaited(const ddprt_output *output) {
    return holds_text(output) ? (struct pollfd){.fd = STDOUT_FILENO, .events = POLLOUT}
                              : (struct pollfd){.fd = output->from, .events = POLLIN};
}

static void take(ddprt_output *output) {
    ssize_t got = read(output->from, output->text, sizeof output->text);
    output->done = 0;
    output->nbytes = got > 0 ? got : 0;
    if (got == 0 || (got < 0 && errno != EINTR))
        output->from = -1;
}

static void give(ddprt_output *output) {
    ssize_t wrote = write(STDOUT_FILENO, output->text + output->done, output->nbytes - output->done);
    if (wrote >= 0)
        output->done += wrote;
    else if (errno != EINTR && errno != EAGAIN)
        output->error = errno;
}

void ddprt_output_copy(ddprt_output *output) {
    for (int calls = 0; calls < MOST_CALLS; calls++) {
        struct pollfd awaited = ddprt_output_awaited(output);
        if (poll(&awaited, 1, 0) <= 0)
            return;
        if (holds_text(output))
            give(output);
        else
            take(output);
    }
}
