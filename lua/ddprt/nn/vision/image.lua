--- Images between layers. The kernels use NHWC, and users see NCHW. So an image layer's result is stored as NHWC, and
--- is transposed only if someone asks for its tensor. A batch norm, a sum and a ReLU are deferred too, until their
--- result is needed. They are then fused into one pass over memory, and backward saves one tensor instead of three.
local gradient = require "ddprt.nn.gradient"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"
local vision = require "ddprt.ffi.vision"

local data = value.data

local image = {}

---@class ddprt.Norm
---@field table ddprt.Tensor as the kernels take it
---@field weight ddprt.Value
---@field bias ddprt.Value
---@field is_of_batch boolean whether its statistics are its input's own

--- ReLU(norm(source) + addend), with the channels last.
---@class ddprt.Image
---@field source ddprt.Value
---@field norm ddprt.Norm?
---@field addend ddprt.Value?
---@field is_rectified boolean?
---@field result ddprt.Value
local Image = {}
Image.__index = Image

--- The orders that move the channels last, and back, by the number of dimensions.
local TO_LAST = { nil, { 1, 2 }, { 1, 3, 2 }, { 1, 3, 4, 2 } }
local TO_SECOND = { nil, { 1, 2 }, { 1, 3, 2 }, { 1, 4, 2, 3 } }

--- Calls `write(out, ...)` to make a part of the input's gradient, if it needs one.
---@param input ddprt.Value
---@param write fun(out: ddprt.Tensor, ...: any)
---@param ... any
function image.write_gradient(input, write, ...)
  if not input._is_tracked then return end
  local whole, has_part = tape.gradient_of(input)
  if not has_part then return write(whole, ...) end
  local part = tensor.empty_like(whole)
  write(part, ...)
  whole:add(part)
  part:close()
end

---@param out ddprt.Tensor
---@param source ddprt.Tensor
---@param order integer[]
local function copy_permuted(out, source, order)
  local permuted = source:permute(order)
  out:copy(permuted)
  permuted:close()
end

--- Returns the shape, the forward function and the backward function of a permutation of `from`.
---@param from ddprt.Value
---@param orders integer[][]
---@param back integer[][]
---@return integer[] shape
---@return fun(): ddprt.Tensor make
---@return fun(gradient: ddprt.Tensor) backward
local function transposition(from, orders, back)
  local sizes, shape = from:shape(), {}
  for dim, taken in ipairs(orders[#sizes]) do
    shape[dim] = sizes[taken]
  end
  local function make()
    local result = tensor.empty(shape)
    copy_permuted(result, data(from), orders[#shape])
    return result
  end
  local function backward(grad_output)
    image.write_gradient(from, copy_permuted, grad_output, back[#shape])
  end
  return shape, make, backward
end

--- Records an operation that runs only if its result is asked for.
---@param inputs ddprt.Value[]
---@param shape integer[]
---@param make fun(): ddprt.Tensor
---@param backward fun(gradient: ddprt.Tensor)
---@return ddprt.Value
local function defer(inputs, shape, make, backward)
  local output = tape.record(false, inputs, backward)
  output._deferred = {
    shape = shape,
    make = function()
      local result = make()
      tape.protect(result)
      return result
    end,
  }
  return output
end

--- Wraps an image as the NCHW value that users see.
---@param fields table
---@return ddprt.Value
local function wrap(fields)
  local shown = defer({ fields.result }, transposition(fields.result, TO_SECOND, TO_LAST))
  shown._image = setmetatable(fields, Image)
  return shown
end

--- Wraps an NHWC value as the NCHW value that users see.
---@param result ddprt.Value
---@return ddprt.Value
function image.channels_first(result)
  return wrap { source = result, result = result }
end

--- `x` with its channels last. That is never the user's own tensor, which may be refilled before backward.
---@param x ddprt.Value
---@return ddprt.Value
function image.channels_last(x)
  if x._image then return x._image.result end
  local _, make, backward = transposition(x, TO_LAST, TO_SECOND)
  return tape.record(make(), { x }, backward)
end

---@param self ddprt.Image
---@param grad_output ddprt.Tensor
local function backward(self, grad_output)
  local norm, x = self.norm, data(self.source)
  local sums =
    vision.normalize_backward(grad_output, self.is_rectified and data(self.result) or nil, x, norm and norm.table)
  if norm and sums then
    local of_batch = norm.is_of_batch and sums or nil
    image.write_gradient(self.source, vision.norm_gradient, grad_output, x, norm.table, of_batch)
    for row, parameter in ipairs { norm.weight, norm.bias } do
      local part = sums:narrow(1, row - 1, 1)
      tape.add_gradient(parameter, part)
      part:close()
    end
    sums:close()
  elseif self.addend then
    tape.add_gradient(self.source, grad_output)
  end
  local last = self.addend or not norm and self.source
  if last then gradient.add_and_close(last, grad_output) end
end

--- The NCHW value of a batch norm, a sum or a ReLU that runs only when its result is needed.
---@param fields table an image's fields, without `result`
---@param extended ddprt.Value? the result of an image whose work this repeats. It gets no gradient.
---@return ddprt.Value
function image.deferred(fields, extended)
  local norm, addend, inputs = fields.norm, fields.addend, { fields.source }
  inputs[#inputs + 1] = extended
  inputs[#inputs + 1] = addend
  inputs[#inputs + 1] = norm and norm.weight
  inputs[#inputs + 1] = norm and norm.bias
  fields.result = defer(inputs, fields.source:shape(), function()
    local is_rectified = fields.is_rectified == true
    return vision.normalize(data(fields.source), norm and norm.table, addend and data(addend), is_rectified)
  end, function(grad_output)
    backward(fields, grad_output)
  end)
  return wrap(fields)
end

---@return ddprt.Value
function Image:relu()
  local fields = { source = self.source, norm = self.norm, addend = self.addend, is_rectified = true }
  return image.deferred(fields, self.result)
end

--- Whether it ends in a norm that has not run yet, into which a sum can be fused.
---@param self ddprt.Image
---@return boolean
local function can_fuse_sum(self)
  return self.norm ~= nil and not (self.addend or self.is_rectified or self.result._data)
end

---@param other ddprt.Image
---@return ddprt.Value? sum nil if the shapes differ
function Image:add(other)
  if tensor.show_shape(self.result:shape()) ~= tensor.show_shape(other.result:shape()) then return nil end
  if not can_fuse_sum(self) then
    self, other = other, self
  end
  if not can_fuse_sum(self) then return image.deferred { source = self.result, addend = other.result } end
  return image.deferred({ source = self.source, norm = self.norm, addend = other.result }, self.result)
end

--- The input of a ReLU that has not run yet, if that ReLU is all the deferred work.
---@return ddprt.Value?
function Image:before_relu()
  return self.is_rectified and not (self.norm or self.addend or self.result._data) and self.source or nil
end

return image
