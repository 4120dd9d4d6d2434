/* This path's sequence kernels, each with the type of its entry in the table. */
#pragma once

#include "../path.h"
#include "sequence.h"

extern const ddprt_sequence_kernels ON_PATH(sequence_table);

#define DECLARE_SEQUENCE_KERNEL(name) __typeof__(*ON_PATH(sequence_table).name) ON_PATH(name);
DDPRT_FOR_EACH_SEQUENCE_KERNEL(DECLARE_SEQUENCE_KERNEL)
