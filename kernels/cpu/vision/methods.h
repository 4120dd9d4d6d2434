/* The vector paths' convolution algorithms. Each function does what the kernel of its name does. */
#pragma once

#include "entries.h"

/* For any shape. */
__typeof__(ON_PATH(convolve)) ON_PATH(onednn_convolve);
__typeof__(ON_PATH(convolve_input_gradient)) ON_PATH(onednn_input_gradient);
__typeof__(ON_PATH(convolve_filter_gradient)) ON_PATH(onednn_filter_gradient);

/* For 3 x 3 filters at stride 1. */
bool ON_PATH(winograd_suits)(const ddprt_conv_geometry *geometry);
__typeof__(ON_PATH(convolve)) ON_PATH(winograd_convolve);
__typeof__(ON_PATH(convolve_input_gradient)) ON_PATH(winograd_input_gradient);
__typeof__(ON_PATH(convolve_filter_gradient)) ON_PATH(winograd_filter_gradient);

/* For inputs with few channels, as in a first layer. */
bool ON_PATH(thin_suits)(const ddprt_conv_geometry *geometry);
__typeof__(ON_PATH(convolve)) ON_PATH(thin_convolve);
__typeof__(ON_PATH(convolve_filter_gradient)) ON_PATH(thin_filter_gradient);
