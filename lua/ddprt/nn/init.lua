--- Models.
local check = require "ddprt.ffi.check"
local functions = require "ddprt.nn.functions"
local layers = require "ddprt.nn.layers"
local module = require "ddprt.nn.module"
local tape = require "ddprt.nn.tape"
local value = require "ddprt.nn.value"

--- A model's parameters in model order, each as `{ name =, tensor = }`.
---@param model ddprt.Module
---@return { name: string, tensor: ddprt.Tensor }[]
local function parameters(model)
  local list = {}
  for index, parameter in ipairs(module.parameters(model)) do
    list[index] = { name = parameter.name, tensor = parameter.value:tensor() }
  end
  return list
end

--- This rank's gradients, by name, of the loss that `forward` returns; and that loss. It communicates nothing.
---@param model ddprt.Module
---@param forward fun(): ddprt.Value
---@return table<string, ddprt.Tensor>
---@return number
local function gradients(model, forward)
  local list, names, found, loss = {}, {}, {}, 0
  for index, parameter in ipairs(module.parameters(model)) do
    list[index], names[parameter.value] = parameter.value, parameter.name
    value.data(parameter.value)
  end
  tape.differentiate(list, check.value("nn.gradients: the forward function", forward, check.callable), {
    on_loss = function(result)
      loss = result:item()
    end,
    on_complete = function(parameter)
      found[names[parameter]] = tape.gradient_of(parameter):clone()
    end,
    on_pause = function() end,
  })
  return found, loss
end

return check.strict("ddprt.nn", {
  module = module.new,
  parameter = module.parameter,
  parameters = parameters,
  gradients = gradients,
  sequential = layers.sequential,
  linear = layers.linear,
  relu = layers.relu,
  flatten = layers.flatten,
  cross_entropy = functions.cross_entropy,
})
