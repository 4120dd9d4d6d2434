// Crops and flips of images.
#include "access.cuh"
#include "augment.h"

namespace ddprt {
namespace {

// A block takes one channel of one image at a time, so that a thread draws a crop once for all its pixels of it.
template <class T>
__global__ void crop_and_flip_kernel(T *result, const T *images, const int32_t *positions, ddprt_image_batch batch,
                                     ddprt_augmentation augmentation) {
    size_t area = batch.height * batch.width;
    for (size_t plane = blockIdx.x; plane < batch.samples * batch.channels; plane += gridDim.x) {
        ddprt_crop crop = ddprt_crop_of(augmentation, positions[plane / batch.channels]);
        for (size_t i = threadIdx.x; i < area; i += blockDim.x) {
            size_t column = i % batch.width;
            // Left of the image or above it, these wrap round to more than any size.
            size_t y = i / batch.width + crop.top,
                   x = (crop.is_flipped ? batch.width - 1 - column : column) + crop.left;
            bool is_inside = y < batch.height && x < batch.width;
            result[plane * area + i] = is_inside ? images[plane * area + y * batch.width + x] : T();
        }
    }
}

void crop_and_flip(void *result, const void *images, const int32_t *positions, ddprt_image_batch batch,
                   ddprt_augmentation augmentation, ddprt_stream *stream) {
    Grid grid = block_each(batch.samples * batch.channels, stream, whole_warps(batch.height * batch.width));
    with_element_type(batch.element_nbytes, [&](auto type) {
        launch(crop_and_flip_kernel<decltype(type)>, grid, stream, result, images, positions, batch, augmentation);
    });
}

} // namespace
} // namespace ddprt

extern "C" const ddprt_augment_kernels ddprt_cuda_augment_table = {ddprt::crop_and_flip};
