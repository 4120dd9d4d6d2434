#ifndef DDPRT_ERROR_H
#define DDPRT_ERROR_H

#include <ddprt.h>

/* Keeps the message for this thread's ddprt_last_error(). Exported for device modules, but not public. */
__attribute__((visibility("default"), format(printf, 1, 2))) void ddprt_set_error(const char *format, ...);

/* A macro, so that compilers and analysers see which status comes back. */
#define ddprt_fail(status, ...) (ddprt_set_error(__VA_ARGS__), (status))

#define DDPRT_TRY(call)                                                                                                \
    do {                                                                                                               \
        ddprt_status status_of_try = (call);                                                                           \
        if (status_of_try != DDPRT_OK)                                                                                 \
            return status_of_try;                                                                                      \
    } while (0)

#endif
