/* The kernels for crops and flips of images, under the rules of kernels.h. */
#pragma once

#include "philox.h"

typedef struct {
    size_t samples, channels, height, width, element_nbytes;
} ddprt_image_batch;

typedef struct ddprt_augment_kernels {
    void (*crop_and_flip)(void *result, const void *images, const int32_t *positions, ddprt_image_batch batch,
                          ddprt_augmentation augmentation, ddprt_stream *stream);
} ddprt_augment_kernels;

/* Where the crop's corner lies in the image, and whether the crop is then flipped. */
typedef struct {
    int64_t top, left;
    bool is_flipped;
} ddprt_crop;

DDPRT_INLINE ddprt_crop ddprt_crop_of(ddprt_augmentation augmentation, int32_t position) {
    ddprt_random_block block = ddprt_philox(augmentation.key, augmentation.draw, (uint64_t)position);
    uint64_t choices = 2 * (uint64_t)augmentation.padding + 1;
    ddprt_crop crop = {(int64_t)(block.a * choices >> 32) - augmentation.padding,
                       (int64_t)(block.b * choices >> 32) - augmentation.padding,
                       augmentation.flip && block.c >> 31 != 0};
    return crop;
}
