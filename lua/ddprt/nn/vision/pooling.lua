--- The pooling layers.
local check = require "ddprt.base.check"
local geometry = require "ddprt.nn.vision.geometry"
local image = require "ddprt.nn.vision.image"
local layer = require "ddprt.nn.layer"
local module = require "ddprt.nn.module"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"
local vision = require "ddprt.ffi.vision"

local pooling = {}

local OPTIONS = { stride = { kind = geometry.size }, padding = { kind = geometry.padding, default = 0 } }
local ADAPTIVE = vision.window({ 0, 0 }, { 0, 0 }, { 0, 0 })

---@alias ddprt.Pool fun(result: ddprt.Tensor, x: ddprt.Value, window: ddprt.Window): ddprt.Value

---@type ddprt.Pool
local function take_largest(result, x, window)
  local before_relu = x._image and x._image:before_relu()
  local source = before_relu or image.channels_last(x)
  local indices = tensor.empty_like(result, "i32")
  vision.max_pool(result, indices, value.data(source), window, source == before_relu)
  tape.constant(indices)
  return image.channels_first(tape.record(result, { source }, function(grad_output)
    image.write_gradient(source, vision.max_pool_gradient, grad_output, indices, window)
  end))
end

---@type ddprt.Pool
local function take_average(result, x, window)
  local source = image.channels_last(x)
  vision.average_pool(result, value.data(source), window)
  return image.channels_first(tape.record(result, { source }, function(grad_output)
    image.write_gradient(source, vision.average_pool_gradient, grad_output, window)
  end))
end

---@param name string
---@param pool ddprt.Pool
---@return fun(kernel: ddprt.Size, options?: { stride: ddprt.Size?, padding: ddprt.Size? }): ddprt.Module
local function sliding(name, pool)
  return function(kernel, options)
    check.value("nn." .. name .. ": the kernel's size", kernel, geometry.size)
    local chosen, this = check.options("nn." .. name, options, OPTIONS), layer.new(name, kernel)
    local size, padding = geometry.pair(kernel), geometry.pair(chosen.padding)
    if 2 * padding[1] > size[1] or 2 * padding[2] > size[2] then
      this:raise ": the padding may be at most half of the kernel's size"
    end
    local window = vision.window(size, geometry.pair(chosen.stride or kernel), padding)
    return module.new {
      forward = function(_, given)
        local x, shape = geometry.images(this, given)
        return pool(geometry.new_result(this, x, window, shape[2]), x, window)
      end,
    }
  end
end

pooling.max, pooling.average = sliding("max_pool2d", take_largest), sliding("avg_pool2d", take_average)

--- Averages an image of any size down to `size`.
---@param size ddprt.Size
---@return ddprt.Module
function pooling.adaptive_average(size, ...)
  check.value("nn.adaptive_avg_pool2d: the result's size", size, geometry.size)
  check.no_more("nn.adaptive_avg_pool2d", 1, "give a number, or a pair { height, width }", size, ...)
  local this, sides = layer.new("adaptive_avg_pool2d", size), geometry.pair(size)
  return module.new {
    forward = function(_, given)
      local x, shape = geometry.images(this, given)
      return take_average(tensor.empty({ shape[1], sides[1], sides[2], shape[2] }, "f32", nil, this.title), x, ADAPTIVE)
    end,
  }
end

return pooling
