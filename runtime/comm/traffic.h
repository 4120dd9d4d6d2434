/* The bytes that a rank's collectives are counted as. */
#pragma once

#include "comm/placement.h"
#include "comm/work.h"

/* Adds a collective to its root's ddprt_traffic. */
void ddprt_traffic_add(const ddprt_work *work);
