/* What rounding to f32 does to a column of numbers. */
#pragma once

#include <math.h>

#include "internal/data.h"

static inline void ddprt_rounding_clear(ddprt_rounding *columns, size_t count) {
    for (size_t i = 0; i < count; i++)
        columns[i] = (ddprt_rounding){.least = INFINITY, .greatest = -INFINITY};
}

/* Returns `number` - `origin` as f32. Numbers that are not finite are left out of the record. */
static inline float ddprt_rounding_add(ddprt_rounding *column, double number, double origin) {
    float rounded = (float)(number - origin);
    double error = fabs(number - origin - rounded);
    if (error < INFINITY) {
        column->least = number < column->least ? number : column->least;
        column->greatest = number > column->greatest ? number : column->greatest;
        column->error = error > column->error ? error : column->error;
    }
    return rounded;
}
