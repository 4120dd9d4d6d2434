--- The kernels of activations, norms, dropout, rotary positions and attention. The callers have checked the arguments.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local sequence = {}

local ACTIVATIONS = library.constants { "relu", "gelu", "gelu_tanh", "tanh", "sigmoid" }

---@alias ddprt.Activation "relu"|"gelu"|"gelu_tanh"|"tanh"|"sigmoid"
---@alias ddprt.DropoutOptions { rate: number, key: integer, draw: integer }
---@alias ddprt.Attention { heads: integer, scale: number, causal: boolean, dropout: ddprt.DropoutOptions }

--- The queries, keys and values, or one tensor of [batch, length, 3 * width] that holds all three.
---@alias ddprt.AttentionInputs ddprt.Tensor[]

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

--- A new tensor of silu(gate) * up.
---@param gate ddprt.Tensor
---@param up ddprt.Tensor
---@return ddprt.Tensor
function sequence.swiglu(gate, up)
  local y = tensor.empty_like(gate, "f32")
  try("swiglu", C.ddprt_swiglu(y, gate, up))
  return y
end

--- Turns y's gradient into gate's, in place, and returns up's.
---@param gradient ddprt.Tensor
---@param gate ddprt.Tensor
---@param up ddprt.Tensor
---@return ddprt.Tensor
function sequence.swiglu_backward(gradient, gate, up)
  local grad_up = tensor.empty_like(up, "f32")
  try("swiglu", C.ddprt_swiglu_backward(gradient, grad_up, gate, up))
  return grad_up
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
---@param centered boolean false for RMS norm
---@return ddprt.Tensor moments what backward needs
function sequence.layer_norm(y, rows, weight, bias, eps, centered)
  local moments = tensor.empty({ rows:shape(1), 2 }, "f32", rows:device())
  try("layer_norm", C.ddprt_layer_norm(y, moments, rows, weight, bias, eps, centered))
  return moments
end

---@param gradient ddprt.Tensor
---@param rows ddprt.Tensor
---@param moments ddprt.Tensor
---@param weight ddprt.Tensor?
---@param centered boolean
---@param out ddprt.Tensor
---@param accumulate boolean
function sequence.layer_norm_backward(gradient, rows, moments, weight, centered, out, accumulate)
  try("layer_norm", C.ddprt_layer_norm_backward(out, gradient, rows, moments, weight, centered, accumulate))
end

---@type fun(out: ddprt.Tensor, gradient: ddprt.Tensor, rows: ddprt.Tensor, moments: ddprt.Tensor, accumulate: boolean)
sequence.layer_norm_weight_gradient = library.raising("layer_norm", C.ddprt_layer_norm_weight_gradient)

--- Turns the heads of x, [..., length, heads * depth], by their positions. y may be x.
---@type fun(y: ddprt.Tensor, x: ddprt.Tensor, depth: integer, base: number, inverse: boolean)
sequence.rotate = library.raising("rotary", C.ddprt_rotate)

--- 1 / sqrt(head_dim), with the root in f32. An exact root would change the last bit for some sizes.
---@param head_dim integer
---@return number
function sequence.default_scale(head_dim)
  return 1 / library.new("float[1]", math.sqrt(head_dim))[0]
end

---@param inputs ddprt.AttentionInputs
---@param settings ddprt.Attention
---@return ddprt.Tensor y
---@return ddprt.Tensor log_sums what backward needs
function sequence.attend(inputs, settings)
  local q, k, v = unpack(inputs)
  local shape = q:shape()
  if not k then shape[3] = shape[3] / 3 end
  local y = tensor.empty(shape, "f32", q:device())
  local log_sums = tensor.empty({ shape[1], settings.heads, shape[#shape - 1] }, "f32", q:device())
  try("attention", C.ddprt_attend(y, log_sums, q, k, v, settings.scale, library.new("ddprt_attention", settings)))
  return y, log_sums
end

--- New tensors of the inputs' gradients.
---@param gradient ddprt.Tensor
---@param inputs ddprt.AttentionInputs
---@param y ddprt.Tensor
---@param log_sums ddprt.Tensor
---@param settings ddprt.Attention
---@return ddprt.AttentionInputs
function sequence.attend_backward(gradient, inputs, y, log_sums, settings)
  local out, q, k, v = {}, unpack(inputs)
  for index, input in ipairs(inputs) do
    out[index] = tensor.empty_like(input, "f32")
    if y:numel() == 0 then out[index]:fill(0) end -- no kernel runs, but keys may be there without queries
  end
  local scale, options = settings.scale, library.new("ddprt_attention", settings)
  try("attention", C.ddprt_attend_backward(out[1], out[2], out[3], gradient, y, log_sums, q, k, v, scale, options))
  return out
end

return sequence
