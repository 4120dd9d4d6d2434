/* For the bindings: TensorBoard's records. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* Writes `data` as a TFRecord, which is 16 bytes longer. */
void ddprt_tfrecord_frame(void *record, const void *data, size_t nbytes);

#pragma GCC visibility pop
