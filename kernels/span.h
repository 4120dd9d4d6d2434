/* A range of bytes, in any memory. */
#pragma once

#include <stddef.h>

typedef struct {
    char *data;
    size_t nbytes;
} ddprt_span;
