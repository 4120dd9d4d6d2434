--- The kernels of activations, layer norm, dropout and attention. The callers have checked their arguments' types.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local sequence = {}

local ACTIVATIONS = library.constants { "relu", "gelu", "gelu_tanh", "tanh", "sigmoid" }

---@alias ddprt.Activation "relu"|"gelu"|"gelu_tanh"|"tanh"|"sigmoid"
---@alias ddprt.DropoutOptions { rate: number, key: integer, draw: integer }
---@alias ddprt.Attention { heads: integer, causal: boolean, dropout: ddprt.DropoutOptions }

---@param name ddprt.Activation
---@param x ddprt.Tensor
---@return ddprt.Tensor
function sequence.activate(name, x)
  local y = tensor.empty_like(x, "f32")
  try(name, C.ddprt_activate(y, x, ACTIVATIONS[name]))
  return y
end

--- Turns y's gradient into x's, in place.
---@param name ddprt.Activation
---@param gradient ddprt.Tensor
---@param x ddprt.Tensor
---@param y ddprt.Tensor
---@return ddprt.Tensor
function sequence.activate_backward(name, gradient, x, y)
  local saved = (name == "gelu" or name == "gelu_tanh") and x or y
  try(name, C.ddprt_activate_backward(gradient, saved, ACTIVATIONS[name]))
  return gradient
end

--- A new tensor of a + scale * b.
---@param a ddprt.Tensor
---@param b ddprt.Tensor of the same shape
---@param scale number
---@return ddprt.Tensor
function sequence.add(a, b, scale)
  local sum = tensor.empty_like(a, "f32")
  try("add", C.ddprt_add(sum, a, b, scale))
  return sum
end

---@param y ddprt.Tensor which may be x
---@param x ddprt.Tensor
---@param dropout ddprt.DropoutOptions
---@return ddprt.Tensor y
function sequence.dropout(y, x, dropout)
  try("dropout", C.ddprt_dropout(y, x, library.new("ddprt_dropout_options", dropout)))
  return y
end

--- Along the last dimension.
---@param x ddprt.Tensor
---@return ddprt.Tensor
function sequence.softmax(x)
  local y = tensor.empty_like(x, "f32")
  try("softmax", C.ddprt_softmax(y, x))
  return y
end

--- Turns y's gradient into x's, in place.
---@type fun(gradient: ddprt.Tensor, y: ddprt.Tensor)
sequence.softmax_backward = library.raising("softmax", C.ddprt_softmax_backward)

---@param y ddprt.Tensor
---@param rows ddprt.Tensor a matrix
---@param weight ddprt.Tensor?
---@param bias ddprt.Tensor?
---@param eps number
---@return ddprt.Tensor moments what backward needs
function sequence.layer_norm(y, rows, weight, bias, eps)
  local moments = tensor.empty({ rows:shape(1), 2 }, "f32", rows:device())
  try("layer_norm", C.ddprt_layer_norm(y, moments, rows, weight, bias, eps))
  return moments
end

---@param gradient ddprt.Tensor
---@param rows ddprt.Tensor
---@param moments ddprt.Tensor
---@param weight ddprt.Tensor?
---@param out ddprt.Tensor
---@param accumulate boolean
function sequence.layer_norm_backward(gradient, rows, moments, weight, out, accumulate)
  try("layer_norm", C.ddprt_layer_norm_backward(out, gradient, rows, moments, weight, accumulate))
end

---@type fun(out: ddprt.Tensor, gradient: ddprt.Tensor, rows: ddprt.Tensor, moments: ddprt.Tensor, accumulate: boolean)
sequence.layer_norm_weight_gradient = library.raising("layer_norm", C.ddprt_layer_norm_weight_gradient)

---@param qkv ddprt.Tensor [batch, length, 3 * width]
---@param settings ddprt.Attention
---@return ddprt.Tensor y
---@return ddprt.Tensor log_sums what backward needs
function sequence.attend(qkv, settings)
  local batch, length, widths = unpack(qkv:shape())
  local y = tensor.empty({ batch, length, widths / 3 }, "f32", qkv:device())
  local log_sums = tensor.empty({ batch, settings.heads, length }, "f32", qkv:device())
  try("attention", C.ddprt_attend(y, log_sums, qkv, library.new("ddprt_attention", settings)))
  return y, log_sums
end

--- A new tensor of qkv's gradient.
---@param gradient ddprt.Tensor
---@param qkv ddprt.Tensor
---@param y ddprt.Tensor
---@param log_sums ddprt.Tensor
---@param settings ddprt.Attention
---@return ddprt.Tensor
function sequence.attend_backward(gradient, qkv, y, log_sums, settings)
  local out = tensor.empty_like(qkv, "f32")
  try("attention", C.ddprt_attend_backward(out, gradient, qkv, y, log_sums, library.new("ddprt_attention", settings)))
  return out
end

return sequence
