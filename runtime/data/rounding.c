#include "data/rounding.h"

bool ddprt_rounding_is_lossy(const ddprt_rounding *column) {
    double range = column->greatest - column->least;
    /* A constant that was worked out in doubles, such as a sum of shares, varies in its last few bits. */
    bool is_constant = range <= 0 || (range < 1 && range < 0x1p-48 * fabs(column->greatest));
    return !is_constant && column->error > range / 1000;
}
