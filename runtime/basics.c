#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "element.h"
#include "error.h"

static _Thread_local char last_error[DDPRT_ERROR_NBYTES];

void ddprt_set_error(const char *format, ...) {
    char message[sizeof last_error]; /* an argument may be the last message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, sizeof message);
}

const char *ddprt_last_error(void) {
    return last_error;
}

const char *ddprt_version(void) {
    return DDPRT_VERSION;
}

double ddprt_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

size_t ddprt_dtype_nbytes(ddprt_dtype dtype) {
    return ddprt_element_nbytes(dtype);
}

const char *ddprt_dtype_name(ddprt_dtype dtype) {
    static const char *const names[] = {"f32", "f16", "bf16", "i32", "i64", "u8", "f64"};
    return (unsigned)dtype <= DDPRT_F64 ? names[dtype] : "?";
}
