--- Convolution, pooling and batch norm, on images with their channels last, as internal/vision.h describes them.
--- The callers have checked their arguments' types. An `out` is overwritten.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try, raising = library.C, library.try, library.raising

local vision = {}

--- A C struct. Each field has the height at 0 and the width at 1. In average pooling, all zeros mean adaptive pooling.
---@class ddprt.Window
---@field kernel integer[]
---@field stride integer[]
---@field padding integer[]

---@param kernel integer[]
---@param stride integer[]
---@param padding integer[]
---@return ddprt.Window
function vision.window(kernel, stride, padding)
  return library.new("ddprt_window", kernel, stride, padding)
end

---@alias ddprt.WindowKernel fun(out: ddprt.Tensor, x: ddprt.Tensor, window: ddprt.Window)
---@alias ddprt.WindowGradient fun(out: ddprt.Tensor, grad: ddprt.Tensor, saved: ddprt.Tensor, window: ddprt.Window)

---@type fun(out: ddprt.Tensor, x: ddprt.Tensor, filters: ddprt.Tensor, bias: ddprt.Tensor?, window: ddprt.Window)
vision.convolve = raising("conv2d", C.ddprt_convolve)

---@type ddprt.WindowGradient from the filters
vision.convolve_input_gradient = raising("conv2d", C.ddprt_convolve_input_gradient)

---@type ddprt.WindowGradient from the input
vision.convolve_filter_gradient = raising("conv2d", C.ddprt_convolve_filter_gradient)

---@type fun(out: ddprt.Tensor, indices: ddprt.Tensor, x: ddprt.Tensor, window: ddprt.Window, is_rectified: boolean)
vision.max_pool = raising("max_pool2d", C.ddprt_max_pool)

---@type ddprt.WindowGradient from the indices
vision.max_pool_gradient = raising("max_pool2d", C.ddprt_max_pool_gradient)

---@type ddprt.WindowKernel
vision.average_pool = raising("avg_pool2d", C.ddprt_average_pool)

---@type ddprt.WindowKernel
vision.average_pool_gradient = raising("avg_pool2d", C.ddprt_average_pool_gradient)

---@class ddprt.BatchNormState
---@field weight ddprt.Tensor
---@field bias ddprt.Tensor
---@field running_mean ddprt.Tensor
---@field running_variance ddprt.Tensor
---@field batches ddprt.Tensor
---@field epsilon number
---@field momentum number

--- Makes a norm's table from the statistics of `x`, and updates the running ones. Without `x`, it uses those.
---@param x ddprt.Tensor?
---@param layer ddprt.BatchNormState
---@return ddprt.Tensor
function vision.prepare_norm(x, layer)
  local norm = tensor.empty({ C.DDPRT_NORM_ROWS, layer.weight:numel() }, "f32", layer.weight:device())
  try("batch_norm", C.ddprt_batch_norm_prepare(norm, x, library.new("ddprt_batch_norm", layer)))
  return norm
end

---@param x ddprt.Tensor
---@param norm ddprt.Tensor?
---@param addend ddprt.Tensor?
---@param is_rectified boolean
---@return ddprt.Tensor
function vision.normalize(x, norm, addend, is_rectified)
  local y = tensor.empty_like(x, "f32")
  try(nil, C.ddprt_normalize(y, x, norm, addend, is_rectified))
  return y
end

--- Changes `grad_output` in place.
---@param grad_output ddprt.Tensor
---@param y ddprt.Tensor? the result, if it was rectified
---@param x ddprt.Tensor
---@param norm ddprt.Tensor?
---@return ddprt.Tensor? sums the gradients of the norm's weight and bias
function vision.normalize_backward(grad_output, y, x, norm)
  local sums = norm and tensor.empty({ 2, x:shape(-1) }, "f32", x:device())
  try(nil, C.ddprt_normalize_backward(grad_output, sums, y, norm and x, norm))
  return sums
end

--- It takes `sums` if the statistics were those of `x`.
---@type fun(out: ddprt.Tensor, grad_output: ddprt.Tensor, x: ddprt.Tensor, norm: ddprt.Tensor, sums: ddprt.Tensor?)
vision.norm_gradient = raising("batch_norm", C.ddprt_batch_norm_gradient)

return vision
