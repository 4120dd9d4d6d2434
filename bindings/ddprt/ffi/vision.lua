--- Convolution, pooling and batch norm, on images with their channels last, as internal/vision.h describes them.
--- The callers have checked their arguments' types. An `out` is overwritten.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local vision = {}

--- Each field is a height and a width. In average pooling, all zeros mean adaptive pooling.
---@class ddprt.Window
---@field kernel integer[]
---@field stride integer[]
---@field padding integer[]

local window_slot = library.new "ddprt_window"

---@param window ddprt.Window
---@return any
local function c_window(window)
  for side = 1, 2 do
    window_slot.kernel[side - 1] = window.kernel[side]
    window_slot.stride[side - 1] = window.stride[side]
    window_slot.padding[side - 1] = window.padding[side]
  end
  return window_slot
end

---@param out ddprt.Tensor
---@param x ddprt.Tensor
---@param filters ddprt.Tensor
---@param bias ddprt.Tensor?
---@param window ddprt.Window
function vision.convolve(out, x, filters, bias, window)
  try("conv2d", C.ddprt_convolve(out, x, filters, bias, c_window(window)))
end

---@param out ddprt.Tensor
---@param grad_output ddprt.Tensor
---@param filters ddprt.Tensor
---@param window ddprt.Window
function vision.convolve_input_gradient(out, grad_output, filters, window)
  try("conv2d", C.ddprt_convolve_input_gradient(out, grad_output, filters, c_window(window)))
end

---@param out ddprt.Tensor
---@param grad_output ddprt.Tensor
---@param x ddprt.Tensor
---@param window ddprt.Window
function vision.convolve_filter_gradient(out, grad_output, x, window)
  try("conv2d", C.ddprt_convolve_filter_gradient(out, grad_output, x, c_window(window)))
end

---@param out ddprt.Tensor
---@param x ddprt.Tensor
---@param window ddprt.Window
---@param is_rectified boolean
---@return ddprt.Tensor indices
function vision.max_pool(out, x, window, is_rectified)
  local indices = tensor.empty_like(out, "i32")
  try("max_pool2d", C.ddprt_max_pool(out, indices, x, c_window(window), is_rectified))
  return indices
end

---@param out ddprt.Tensor
---@param grad_output ddprt.Tensor
---@param indices ddprt.Tensor
---@param window ddprt.Window
function vision.max_pool_gradient(out, grad_output, indices, window)
  try("max_pool2d", C.ddprt_max_pool_gradient(out, grad_output, indices, c_window(window)))
end

---@param out ddprt.Tensor
---@param x ddprt.Tensor
---@param window ddprt.Window
function vision.average_pool(out, x, window)
  try("avg_pool2d", C.ddprt_average_pool(out, x, c_window(window)))
end

---@param out ddprt.Tensor
---@param grad_output ddprt.Tensor
---@param window ddprt.Window
function vision.average_pool_gradient(out, grad_output, window)
  try("avg_pool2d", C.ddprt_average_pool_gradient(out, grad_output, c_window(window)))
end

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

---@param out ddprt.Tensor
---@param grad_output ddprt.Tensor
---@param x ddprt.Tensor
---@param norm ddprt.Tensor
---@param sums ddprt.Tensor? if the statistics were those of `x`
function vision.norm_gradient(out, grad_output, x, norm, sums)
  try("batch_norm", C.ddprt_batch_norm_gradient(out, grad_output, x, norm, sums))
end

return vision
