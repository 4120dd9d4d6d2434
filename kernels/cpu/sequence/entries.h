/* This path's sequence kernels, each with the type of its entry in the table. */
#pragma once

#include "../path.h"
#include "sequence.h"

#define DECLARE_SEQUENCE_KERNEL(name) __typeof__(*((ddprt_sequence_kernels *)0)->name) ON_PATH(name);
DDPRT_FOR_EACH_SEQUENCE_KERNEL(DECLARE_SEQUENCE_KERNEL)
