--- Modules: tables of parameters and other modules, with a forward function.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local module = {}

--- Call it as a function to run `forward`.
---@class ddprt.Module
---@field forward fun(self: ddprt.Module, ...: any): any
---@field [any] any
---@overload fun(...: any): ddprt.Value

local Module = {}

---@param self ddprt.Module
---@param x any
---@param ... any
---@return any
function Module.__call(self, x, ...)
  return self:forward(tensor.is(x) and value.new(x, false) or x, ...)
end

module.kind = check.kind("a module, such as nn.sequential or nn.module makes", function(candidate)
  return getmetatable(candidate) == Module
end)

--- Makes a module of `fields`: a `forward` function, and the parameters and modules that it uses, in tables or not.
---@param fields table
---@return ddprt.Module
function module.new(fields)
  check.value("nn.module: the argument", fields, check.table)
  check.value("nn.module: its field forward", fields.forward, check.callable)
  return setmetatable(fields, Module) --[[@as ddprt.Module]]
end

--- A parameter whose weights are made when they are first needed, by which time the run has its seed.
---@param shape integer[]
---@param initialize fun(weights: ddprt.Tensor, generator: ddprt.Generator)
---@return ddprt.Value
function module.lazy_parameter(shape, initialize)
  local parameter = value.new(false, true)
  parameter._parameter = { shape = shape, initialize = initialize, site = blame.site() }
  return parameter
end

--- A parameter that starts as a copy of `weights`.
---@param weights ddprt.Tensor
---@return ddprt.Value
function module.parameter(weights)
  check.value("nn.parameter: the argument", weights, tensor.kind)
  local parameter = module.lazy_parameter(weights:shape(), function(made)
    made:copy(weights)
  end)
  value.data(parameter)
  return parameter
end

--- List entries first, then by name, but with a weight before its bias as in PyTorch.
---@param fields table
---@return any[]
local function keys_in_order(fields)
  local keys = { rawget(fields, "weight") ~= nil and "weight" or nil }
  for _, key in ipairs(check.sorted_keys(fields)) do
    if key ~= "weight" then keys[#keys + 1] = key end
  end
  return keys
end

---@alias ddprt.NamedParameter { name: string, shape: integer[], value: ddprt.Value }

--- A model's parameters, in model order. List entries are named from 0. A shared one is listed once, by its first name.
---@param model ddprt.Module
---@return ddprt.NamedParameter[]
function module.parameters(model)
  local found, seen, taken = {}, {}, {}
  local function visit(field, name)
    if type(field) ~= "table" or seen[field] then return end
    seen[field] = true
    if not value.is(field) then
      for _, key in ipairs(keys_in_order(field)) do
        local part = type(key) == "number" and key - 1 or key
        if type(part) == "string" or type(part) == "number" then
          visit(rawget(field, key), (name and name .. "." or "") .. part)
        end
      end
    elseif field._parameter then
      if taken[name] then blame.raise_at(field._parameter.site, "two parameters are both named '%s'", name) end
      found[#found + 1], taken[name] = { name = name, shape = field:shape(), value = field }, true
    end
  end
  visit(check.value("the model", model, module.kind), nil)
  return found
end

return module
