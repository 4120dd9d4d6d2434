/* Picks a convolution algorithm. The choice depends only on the shapes, so that a run can be repeated. */
#include "methods.h"

void ON_PATH(convolve)(float *y, const float *x, const float *filters, const float *bias,
                       const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    if (ON_PATH(winograd_suits)(geometry))
        ON_PATH(winograd_convolve)(y, x, filters, bias, geometry, stream);
    else if (ON_PATH(thin_suits)(geometry))
        ON_PATH(thin_convolve)(y, x, filters, bias, geometry, stream);
    else
        ON_PATH(onednn_convolve)(y, x, filters, bias, geometry, stream);
}

void ON_PATH(convolve_input_gradient)(float *grad_input, const float *grad_output, const float *filters,
                                      const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    if (ON_PATH(winograd_suits)(geometry))
        ON_PATH(winograd_input_gradient)(grad_input, grad_output, filters, geometry, stream);
    else
        ON_PATH(onednn_input_gradient)(grad_input, grad_output, filters, geometry, stream);
}

void ON_PATH(convolve_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                       const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    if (ON_PATH(winograd_suits)(geometry))
        ON_PATH(winograd_filter_gradient)(grad_filters, grad_output, x, geometry, stream);
    else if (ON_PATH(thin_suits)(geometry))
        ON_PATH(thin_filter_gradient)(grad_filters, grad_output, x, geometry, stream);
    else
        ON_PATH(onednn_filter_gradient)(grad_filters, grad_output, x, geometry, stream);
}
