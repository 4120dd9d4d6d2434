/* For the bindings: crops and flips of images. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

/* Makes new images of the same shape, [samples, height, width] or [samples, channels, height, width], and any dtype.
 * An image's crop and flip depend only on the key, the draw and its entry of `positions`. */
ddprt_status ddprt_crop_and_flip(ddprt_tensor **result, const ddprt_tensor *images, const ddprt_tensor *positions,
                                 const ddprt_augmentation *augmentation);

#pragma GCC visibility pop
