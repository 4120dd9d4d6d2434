--- The built-in modules. Names, layouts and first weights are PyTorch's.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local functions = require "ddprt.nn.functions"
local module = require "ddprt.nn.module"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local layers = {}

local LINEAR = { bias = { kind = check.boolean, default = true } }

---@param inputs integer
---@param outputs integer
---@param options? { bias: boolean? }
---@return ddprt.Module
function layers.linear(inputs, outputs, options)
  check.value("nn.linear: the number of inputs", inputs, check.count)
  check.value("nn.linear: the number of outputs", outputs, check.count)
  local site, bound = blame.site(), 1 / math.sqrt(inputs)
  local function initialize(weights, generator)
    generator:uniform(weights, -bound, bound)
  end
  return module.new {
    weight = module.lazy_parameter({ outputs, inputs }, initialize),
    bias = check.options("nn.linear", options, LINEAR).bias and module.lazy_parameter({ outputs }, initialize) or nil,
    forward = function(self, x)
      x = value.of("nn.linear: the input", x)
      local given = value.data(x)
      local shape = given:shape()
      if shape[#shape] ~= inputs or not tensor.is_float(given) then
        local format = "nn.linear(%d, %d) needs floats whose last dimension is %d, but got %s of shape %s"
        blame.raise_at(site, format, inputs, outputs, inputs, given:dtype(), tensor.show_shape(shape))
      end
      return functions.linear(x, self.weight, self.bias)
    end,
  }
end

--- Makes a module with no parameters out of a function of one value.
---@param name string
---@param forward fun(x: ddprt.Value): ddprt.Value
---@return fun(...: nil): ddprt.Module
local function plain_layer(name, forward)
  return function(...)
    if select("#", ...) > 0 then
      blame.raise("nn.%s() makes a layer, and takes no argument; apply it as in nn.%s()(x)", name, name)
    end
    return module.new {
      forward = function(_, x)
        return forward(value.of("nn." .. name .. ": the input", x))
      end,
    }
  end
end

layers.relu = plain_layer("relu", function(x)
  return x:relu()
end)

--- Keeps the first dimension, and joins the rest.
layers.flatten = plain_layer("flatten", function(x)
  return x:view(x:shape(1), -1)
end)

--- Runs modules, or plain functions, one after another.
---@param list (ddprt.Module|function)[]
---@return ddprt.Module
function layers.sequential(list)
  local fields, count = {}, 0
  for key, layer in pairs(check.value("nn.sequential: the argument", list, check.table)) do
    for name, constructor in pairs(layers) do
      if layer == constructor then
        blame.raise("nn.sequential: entry %s is nn.%s itself; call it, as in nn.%s()", key, name, name)
      end
    end
    fields[key], count = layer, count + 1
  end
  for index = 1, count do
    check.value("nn.sequential: entry " .. index, fields[index], check.either(module.kind, check.callable))
  end
  function fields:forward(x)
    for index = 1, count do
      x = self[index](x)
    end
    return x
  end
  return module.new(fields)
end

return layers
