/* Crops and flips of images. */
#include "augment.h"

#include "path.h"

/* One channel of one image. */
DDPRT_INLINE void crop_plane(char *restrict result, const char *restrict image, ddprt_crop crop, int64_t height,
                             int64_t width, size_t nbytes) {
    int64_t first = crop.left < 0 ? -crop.left : 0, stop = crop.left > 0 ? width - crop.left : width;
    memset(result, 0, height * width * nbytes);
    for (int64_t y = crop.top < 0 ? -crop.top : 0; y < height && y + crop.top < height && first < stop; y++) {
        int64_t from = (y + crop.top) * width + crop.left;
        if (crop.is_flipped)
            for (int64_t x = first; x < stop; x++)
                copy_element(result, y * width + width - 1 - x, image, from + x, nbytes);
        else
            memcpy(result + (y * width + first) * nbytes, image + (from + first) * nbytes, (stop - first) * nbytes);
    }
}

static void crop_and_flip(void *result, const void *images, const int32_t *positions, ddprt_image_batch batch,
                          ddprt_augmentation augmentation, ddprt_stream *stream) {
    size_t planes = batch.samples * batch.channels, plane_nbytes = batch.height * batch.width * batch.element_nbytes;
    THREADED(planes * batch.height * batch.width)
    for (size_t plane = 0; plane < planes; plane++) {
        ddprt_crop crop = ddprt_crop_of(augmentation, positions[plane / batch.channels]);
        char *to = (char *)result + plane * plane_nbytes;
        const char *from = (const char *)images + plane * plane_nbytes;
        FOR_ELEMENT_SIZE(nbytes, batch.element_nbytes, crop_plane(to, from, crop, batch.height, batch.width, nbytes))
    }
}

const ddprt_augment_kernels ON_PATH(augment_table) = {crop_and_flip};
