/* The queue's part in the timeline. */
#pragma once

#include "comm/work.h"
#include "internal/timeline.h"

/* Adds a collective that ends now. Any thread may call it. */
void ddprt_timeline_add_work(const ddprt_work *work);
