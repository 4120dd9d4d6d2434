/* Each kernel takes its type from its entry in the table. */
#pragma once

#include "../path.h"
#include "vision.h"

#define DECLARE_VISION_KERNEL(name) __typeof__(*((ddprt_vision_kernels *)0)->name) ON_PATH(name);
DDPRT_FOR_EACH_VISION_KERNEL(DECLARE_VISION_KERNEL)
