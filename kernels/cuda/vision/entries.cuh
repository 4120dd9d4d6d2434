// The entries of the vision table, each with the type that vision.h gives it, and what their kernels share.
#pragma once

#include "../access.cuh"
#include "vision.h"

namespace ddprt::vision {

#define DDPRT_DECLARE(name) std::remove_pointer_t<decltype(ddprt_vision_kernels::name)> name;
DDPRT_FOR_EACH_VISION_KERNEL(DDPRT_DECLARE)
#undef DDPRT_DECLARE

struct ImageIndex {
    size_t sample;
    int row, column, channel;
};

// One image has fewer than 2^31 values, so only the first division is of 64 bits.
DDPRT_DEVICE ImageIndex image_index_of(size_t index, int height, int width, size_t channels) {
    size_t each = (size_t)height * width * channels;
    int within = (int)(index % each), pixel = within / (int)channels;
    return {index / each, pixel / width, pixel % width, within % (int)channels};
}

// The outputs whose windows cover a row or a column of the image.
DDPRT_DEVICE ddprt_range covering(ddprt_conv_dim dim, int position) {
    if (dim.kernel == 0)
        return {(int)((int64_t)position * dim.outputs / dim.size),
                (int)(((int64_t)(position + 1) * dim.outputs + dim.size - 1) / dim.size)};
    int reach = position + dim.padding;
    return {reach < dim.kernel ? 0 : (reach - dim.kernel) / dim.stride + 1,
            lesser(reach / dim.stride + 1, dim.outputs)};
}

} // namespace ddprt::vision
