/* What the queue tells a recording. These do nothing where there is none. */
#pragma once

#include "comm/work.h"
#include "internal/recording.h"

void ddprt_recording_note_start(ddprt_work *work);
void ddprt_recording_note_wait(ddprt_work *work);
/* The time between these two is no computing. */
void ddprt_recording_pause(ddprt_recording *recording);
void ddprt_recording_resume(ddprt_recording *recording);
/* Whether finished work must go on holding its tensors. On a slower network their next use would wait for it. */
bool ddprt_recording_expects_wait(const ddprt_work *work);
