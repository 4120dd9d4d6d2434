--- Models.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local functions = require "ddprt.nn.functions"
local layers = require "ddprt.nn.layers"
local module = require "ddprt.nn.module"
local suspend = require "ddprt.ffi.suspend"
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
  check.value("nn.gradients: the forward function", forward, check.callable)
  local list, names, found, loss = {}, {}, {}, 0
  for index, parameter in ipairs(module.parameters(model)) do
    list[index], names[parameter.value] = parameter.value, parameter.name
    value.data(parameter.value)
  end
  -- A hook or a policy may call this in the middle of a step, whose gradients are set aside meanwhile. So a hook
  -- must not give way to that step's backward either.
  local aside, task = {}, suspend.task
  for index, parameter in ipairs(list) do
    aside[index], parameter._gradient = { parameter._gradient, parameter._has_gradient }, false
  end
  suspend.task = nil
  local ok, problem = xpcall(tape.differentiate, blame.explain, list, forward, {
    on_loss = function(result)
      loss = result:item()
    end,
    on_complete = function(parameter)
      found[names[parameter]] = tape.gradient_of(parameter)
    end,
    on_pause = function() end,
  })
  suspend.task = task
  for index, parameter in ipairs(list) do
    parameter._gradient, parameter._has_gradient = unpack(aside[index])
  end
  if not ok then error(problem, 0) end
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
