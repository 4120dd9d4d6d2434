#pragma once

#include <ddprt.h>

/* Marks what ddprt's own modules call. It is not public. */
#define DDPRT_EXPORT __attribute__((visibility("default")))

enum { DDPRT_ERROR_NBYTES = 4000 };

/* Keeps the message for this thread's ddprt_last_error(). */
DDPRT_EXPORT __attribute__((format(printf, 1, 2))) void ddprt_set_error(const char *format, ...);

/* A macro, so that compilers and analysers see which status comes back. */
#define ddprt_fail(status, ...) (ddprt_set_error(__VA_ARGS__), (status))

/* For what malloc has returned. */
#define ddprt_expect_memory(pointer) ((pointer) ? DDPRT_OK : ddprt_fail(DDPRT_ENOMEM, "out of memory"))

#define DDPRT_TRY(call)                                                                                                \
    do {                                                                                                               \
        ddprt_status status_of_try = (call);                                                                           \
        if (status_of_try != DDPRT_OK)                                                                                 \
            return status_of_try;                                                                                      \
    } while (0)
