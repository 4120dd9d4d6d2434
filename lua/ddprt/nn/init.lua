--- `ddprt.nn`: layers, losses, and functions of whole models.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local containers = require "ddprt.nn.containers"
local layers = require "ddprt.nn.layers"
local losses = require "ddprt.nn.losses"
local module = require "ddprt.nn.module"
local pairs = require "ddprt.base.pairs"
local tape = require "ddprt.nn.tape"
local task = require "ddprt.ffi.task"
local transformer = require "ddprt.nn.transformer"
local value = require "ddprt.nn.value"
local weights = require "ddprt.nn.weights"

local nn = {
  module = module.new,
  parameter = module.parameter,
  buffer = module.buffer,
  operation = require "ddprt.nn.operation",
  is_training = tape.is_training,

  load = weights.load,
  save = weights.save,

  sequential = containers.sequential,
  residual = containers.residual,
  cat = containers.cat,

  attention = transformer.attention,
  rotary = transformer.rotary,
  swiglu = transformer.swiglu,

  cross_entropy = losses.cross_entropy,
  mse_loss = losses.mse_loss,
  mean_of = losses.mean_of,
}

---@param named ddprt.NamedParameter[]
---@return ddprt.NamedTensor[]
local function tensors_of(named)
  local list = {}
  for index, entry in ipairs(named) do
    list[index] = { name = entry.name, tensor = entry.value:tensor() }
  end
  return list
end

--- A model's parameters in model order, each as `{ name =, tensor = }`.
---@param model ddprt.Module
---@return ddprt.NamedTensor[]
function nn.parameters(model)
  return tensors_of(module.parameters(model))
end

--- A model's buffers, in the same form.
---@param model ddprt.Module
---@return ddprt.NamedTensor[]
function nn.buffers(model)
  return tensors_of(module.buffers(model))
end

--- Calls `forward`, a model or a function, as an evaluation does, and frees all that it computed. Values among its
--- results come back as tensors of their own.
---@param forward ddprt.Module|function
---@param ... any its arguments
---@return any ...
function nn.without_gradients(forward, ...)
  check.value("nn.without_gradients: the first argument", forward, check.either(module.kind, check.callable))
  local arguments, results = { count = select("#", ...), ... }, { count = 0 }
  local function keep(...)
    results = { count = select("#", ...), ... }
    for index = 1, results.count do
      if value.is(results[index]) then results[index] = value.data(results[index]):clone() end
    end
  end
  tape.without_gradients(function()
    keep(forward(unpack(arguments, 1, arguments.count)))
  end)
  return unpack(results, 1, results.count)
end

--- Returns this rank's gradients, by name, of the loss that `forward` returns, and that loss. It communicates nothing.
---@param model ddprt.Module
---@param forward fun(): ddprt.Value
---@return table<string, ddprt.Tensor>
---@return number
function nn.gradients(model, forward)
  check.value("nn.gradients: the forward function", forward, check.callable)
  local list, names, found, loss = {}, {}, {}, 0
  for index, parameter in ipairs(module.parameters(model)) do
    list[index], names[parameter.value] = parameter.value, parameter.name
    value.data(parameter.value)
  end
  -- A hook or a policy may call this in the middle of a step, whose gradients are set aside meanwhile. A hook
  -- must not yield to that step's backward until they are back.
  local aside = {}
  for index, parameter in ipairs(list) do
    aside[index], parameter._gradient = { parameter._gradient, parameter._has_gradient }, false
  end
  local ok, problem = task.without_suspending(xpcall, tape.differentiate, blame.explain, list, forward, {
    on_loss = function(result)
      loss = result:item()
    end,
    on_complete = function(parameter)
      found[names[parameter]] = tape.gradient_of(parameter)
    end,
    on_pause = function() end,
  })
  for index, parameter in ipairs(list) do
    parameter._gradient, parameter._has_gradient = unpack(aside[index])
  end
  if not ok then error(problem, 0) end
  return found, loss
end

check.strict("ddprt.nn", nn)

for name, constructor in pairs(layers) do
  nn[name] = constructor
  containers.constructors[nn[name]] = name
end

return nn
