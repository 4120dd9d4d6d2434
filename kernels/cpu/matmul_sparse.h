#pragma once

#include "path.h"

/* Computes one product of the batch, if `a` has so many zeros that skipping them is faster. Returns whether it did. */
bool ON_PATH(multiply_if_sparse)(const ddprt_product *product, ddprt_stream *stream);
