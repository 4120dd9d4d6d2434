--- nn.conv2d.
local check = require "ddprt.base.check"
local geometry = require "ddprt.nn.vision.geometry"
local gradient = require "ddprt.nn.gradient"
local image = require "ddprt.nn.vision.image"
local layer = require "ddprt.nn.layer"
local module = require "ddprt.nn.module"
local tape = require "ddprt.nn.tape"
local value = require "ddprt.nn.value"
local vision = require "ddprt.ffi.vision"

local data = value.data

local OPTIONS = {
  stride = { kind = geometry.size, default = 1 },
  padding = { kind = geometry.padding, default = 0 },
  bias = { kind = check.boolean, default = true },
}

---@param inputs integer channels
---@param outputs integer channels
---@param kernel ddprt.Size
---@param options? { stride: ddprt.Size?, padding: ddprt.Size?, bias: boolean? }
---@return ddprt.Module
return function(inputs, outputs, kernel, options)
  check.value("nn.conv2d: the number of input channels", inputs, check.count)
  check.value("nn.conv2d: the number of output channels", outputs, check.count)
  check.value("nn.conv2d: the kernel's size", kernel, geometry.size)
  local chosen, this = check.options("nn.conv2d", options, OPTIONS), layer.new("conv2d", inputs, outputs, kernel)
  local window = vision.window(geometry.pair(kernel), geometry.pair(chosen.stride), geometry.pair(chosen.padding))
  local height, width = unpack(geometry.pair(kernel))
  local shape, bound = { outputs, inputs, height, width }, 1 / math.sqrt(inputs * height * width)
  return module.new {
    weight = layer.uniform(shape, bound),
    bias = chosen.bias and layer.uniform({ outputs }, bound) or nil,
    forward = function(self, given)
      local x, weight = geometry.images(this, given, inputs), this:parameter(self, "weight", shape)
      local bias = self.bias and this:parameter(self, "bias", { outputs }) or nil
      local result, source = geometry.new_result(this, x, window, outputs), image.channels_last(x)
      vision.convolve(result, data(source), data(weight), bias and data(bias), window)
      return image.channels_first(tape.record(result, { source, weight, bias }, function(grad_output)
        image.write_gradient(weight, vision.convolve_filter_gradient, grad_output, data(source), window)
        gradient.add_rows(bias, grad_output)
        image.write_gradient(source, vision.convolve_input_gradient, grad_output, data(weight), window)
      end))
    end,
  }
end
