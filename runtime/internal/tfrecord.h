/* For the bindings: TensorBoard's records. */
#ifndef DDPRT_INTERNAL_TFRECORD_H
#define DDPRT_INTERNAL_TFRECORD_H

#include <ddprt.h>

#pragma GCC visibility push(default)

/* Writes `data` as a TFRecord, which is 16 bytes longer. */
void ddprt_tfrecord_frame(void *record, const void *data, size_t nbytes);

#pragma GCC visibility pop
#endif
