--- The layers for images, by their public names. Names, layouts and initial weights are PyTorch's.
local batch_norm = require "ddprt.nn.vision.batch_norm"
local pooling = require "ddprt.nn.vision.pooling"

return {
  conv2d = require "ddprt.nn.vision.convolution",
  max_pool2d = pooling.max,
  avg_pool2d = pooling.average,
  adaptive_avg_pool2d = pooling.adaptive_average,
  batch_norm1d = batch_norm("batch_norm1d", { 2, 3 }),
  batch_norm2d = batch_norm("batch_norm2d", { 4 }),
}
