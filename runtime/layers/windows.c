/* Convolution and pooling: the operations that slide a window over images. */
#include "internal/vision.h"
#include "tensor/operation.h"
#include "vision.h"

static ddprt_status expect_images(const ddprt_tensor *images) {
    DDPRT_TRY(ddprt_tensor_expect_float(images, "an image"));
    const int64_t *sizes = images->shape.sizes;
    if (images->shape.ndim != 4 || sizes[1] == 0 || sizes[2] == 0 || sizes[3] == 0)
        return ddprt_fail(DDPRT_EINVAL, "images must be [samples, height, width, channels], not %s",
                          DDPRT_SHAPE_OF(images));
    if ((double)sizes[1] * (double)sizes[2] * (double)sizes[3] > INT32_MAX / 4)
        return ddprt_fail(DDPRT_EINVAL, "images of shape %s are too large", DDPRT_SHAPE_OF(images));
    return DDPRT_OK;
}

static bool is_valid_dim(ddprt_conv_dim dim, bool may_adapt) {
    if (dim.kernel == 0)
        return may_adapt && dim.stride == 0 && dim.padding == 0;
    int64_t travel = dim.size + 2 * (int64_t)dim.padding - dim.kernel;
    return dim.kernel > 0 && dim.stride > 0 && dim.padding >= 0 && dim.padding <= INT32_MAX / 4 && travel >= 0 &&
           dim.outputs == travel / dim.stride + 1;
}

static ddprt_status find_geometry(ddprt_conv_geometry *geometry, const ddprt_tensor *y, const ddprt_tensor *x,
                                  const ddprt_window *window, bool may_adapt) {
    DDPRT_TRY(expect_images(x));
    DDPRT_TRY(expect_images(y));
    const int64_t *from = x->shape.sizes, *to = y->shape.sizes;
    ddprt_conv_dim sides[2];
    for (int side = 0; side < 2; side++)
        sides[side] = (ddprt_conv_dim){(int)from[side + 1], (int)to[side + 1], window->kernel[side],
                                       window->stride[side], window->padding[side]};
    *geometry = (ddprt_conv_geometry){from[0], from[3], to[3], sides[0], sides[1]};
    if (from[0] != to[0] || !is_valid_dim(sides[0], may_adapt) || !is_valid_dim(sides[1], may_adapt) ||
        (sides[0].kernel == 0) != (sides[1].kernel == 0))
        return ddprt_fail(DDPRT_EINVAL, "the window does not make images of shape %s from %s", DDPRT_SHAPE_OF(y),
                          DDPRT_SHAPE_OF(x));
    return DDPRT_OK;
}

static ddprt_status find_convolution(ddprt_conv_geometry *geometry, const ddprt_tensor *y, const ddprt_tensor *x,
                                     const ddprt_tensor *filters, const ddprt_window *window) {
    DDPRT_TRY(find_geometry(geometry, y, x, window, false));
    DDPRT_TRY(ddprt_tensor_expect_float(filters, "the filters"));
    ddprt_shape wanted = {.ndim = 4,
                          .sizes = {y->shape.sizes[3], x->shape.sizes[3], window->kernel[0], window->kernel[1]}};
    if (!ddprt_shape_equals(&filters->shape, &wanted))
        return ddprt_fail(DDPRT_EINVAL, "the filters must have shape %s, not %s", ddprt_shape_describe(&wanted).text,
                          DDPRT_SHAPE_OF(filters));
    return DDPRT_OK;
}

ddprt_status ddprt_convolve(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_tensor *filters,
                            const ddprt_tensor *bias, const ddprt_window *window) {
    ddprt_conv_geometry geometry;
    DDPRT_TRY(find_convolution(&geometry, y, x, filters, window));
    if (bias && bias->count != geometry.outputs)
        return ddprt_fail(DDPRT_EINVAL, "the bias must have shape [%zu], not %s", geometry.outputs,
                          DDPRT_SHAPE_OF(bias));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    const float *images = ddprt_operation_read_factor(&op, x);
    const float *weights = ddprt_operation_read_factor(&op, filters);
    const float *added = ddprt_operation_read(&op, bias, DDPRT_F32);
    return DDPRT_RUN(&op, geometry.samples, vision->convolve, results, images, weights, added, &geometry);
}

ddprt_status ddprt_convolve_input_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                           const ddprt_tensor *filters, const ddprt_window *window) {
    ddprt_conv_geometry geometry;
    DDPRT_TRY(find_convolution(&geometry, grad_output, grad_input, filters, window));
    ddprt_operation op = ddprt_operation_begin(grad_output);
    float *results = ddprt_operation_write(&op, grad_input, DDPRT_F32);
    const float *grads = ddprt_operation_read_factor(&op, grad_output);
    const float *weights = ddprt_operation_read_factor(&op, filters);
    return DDPRT_RUN(&op, geometry.samples, vision->convolve_input_gradient, results, grads, weights, &geometry);
}

ddprt_status ddprt_convolve_filter_gradient(ddprt_tensor *grad_filters, const ddprt_tensor *grad_output,
                                            const ddprt_tensor *x, const ddprt_window *window) {
    ddprt_conv_geometry geometry;
    DDPRT_TRY(find_convolution(&geometry, grad_output, x, grad_filters, window));
    if (geometry.samples == 0)
        return ddprt_tensor_binary(grad_filters, DDPRT_ASSIGN, NULL, 0);
    ddprt_operation op = ddprt_operation_begin(grad_output);
    float *results = ddprt_operation_write(&op, grad_filters, DDPRT_F32);
    const float *grads = ddprt_operation_read_factor(&op, grad_output);
    const float *images = ddprt_operation_read_factor(&op, x);
    return DDPRT_RUN(&op, geometry.samples, vision->convolve_filter_gradient, results, grads, images, &geometry);
}

/* `indices` is NULL for average pooling. */
static ddprt_status find_pooling(ddprt_conv_geometry *geometry, const ddprt_tensor *y, const ddprt_tensor *indices,
                                 const ddprt_tensor *x, const ddprt_window *window) {
    DDPRT_TRY(find_geometry(geometry, y, x, window, !indices));
    if (geometry->outputs != geometry->channels)
        return ddprt_fail(DDPRT_EINVAL, "pooling keeps the channels, but %s became %s", DDPRT_SHAPE_OF(x),
                          DDPRT_SHAPE_OF(y));
    if (window->padding[0] > window->kernel[0] / 2 || window->padding[1] > window->kernel[1] / 2)
        return ddprt_fail(DDPRT_EINVAL, "the padding may be at most half of the window");
    return ddprt_tensor_expect_operand(y, indices, DDPRT_I32, "the indices");
}

ddprt_status ddprt_max_pool(ddprt_tensor *y, ddprt_tensor *indices, const ddprt_tensor *x, const ddprt_window *window,
                            bool rectified) {
    ddprt_conv_geometry geometry;
    DDPRT_TRY(find_pooling(&geometry, y, indices, x, window));
    ddprt_operation op = ddprt_operation_begin(x);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    int32_t *pixels = ddprt_operation_write(&op, indices, DDPRT_I32);
    const float *images = ddprt_operation_read(&op, x, DDPRT_F32);
    if (!indices)
        return DDPRT_RUN(&op, geometry.samples, vision->average_pool, results, images, &geometry);
    return DDPRT_RUN(&op, geometry.samples, vision->max_pool, results, pixels, images, rectified, &geometry);
}

ddprt_status ddprt_average_pool(ddprt_tensor *y, const ddprt_tensor *x, const ddprt_window *window) {
    return ddprt_max_pool(y, NULL, x, window, false);
}

ddprt_status ddprt_max_pool_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                     const ddprt_tensor *indices, const ddprt_window *window) {
    ddprt_conv_geometry geometry;
    DDPRT_TRY(find_pooling(&geometry, grad_output, indices, grad_input, window));
    ddprt_operation op = ddprt_operation_begin(grad_output);
    float *results = ddprt_operation_write(&op, grad_input, DDPRT_F32);
    const float *grads = ddprt_operation_read(&op, grad_output, DDPRT_F32);
    const int32_t *pixels = ddprt_operation_read(&op, indices, DDPRT_I32);
    return DDPRT_RUN(&op, geometry.samples, vision->pool_gradient, results, grads, pixels, &geometry);
}

ddprt_status ddprt_average_pool_gradient(ddprt_tensor *grad_input, const ddprt_tensor *grad_output,
                                         const ddprt_window *window) {
    return ddprt_max_pool_gradient(grad_input, grad_output, NULL, window);
}
