--- What a forward function computes with: a tensor, and its place in the record that backward follows.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local generators = require "ddprt.ffi.generator"
local tensor = require "ddprt.ffi.tensor"

local value = {}

---@class ddprt.ParameterOrigin
---@field shape integer[]
---@field initialize fun(weights: ddprt.Tensor, generator: ddprt.Generator)
---@field site string?

---@class ddprt.Value
---@field _data ddprt.Tensor|false false for a parameter that has no weights yet
---@field _gradient ddprt.Tensor|false
---@field _has_gradient boolean whether backward has written `_gradient` yet
---@field _is_tracked boolean whether it depends on a parameter
---@field _is_fixed boolean whether its numbers are read-only
---@field _is_cut_off boolean whether it came from a parameter with no tape to record how
---@field _parameter false|ddprt.ParameterOrigin
local Value = {}
Value.__index = check.strict("a value in a forward function", Value)

value.methods = Value

---@param data ddprt.Tensor|false
---@param is_tracked boolean
---@return ddprt.Value
function value.new(data, is_tracked)
  return setmetatable({
    _data = data,
    _gradient = false,
    _has_gradient = false,
    _is_tracked = is_tracked,
    _is_fixed = false,
    _is_cut_off = false,
    _parameter = false,
  }, Value)
end

---@param candidate any
---@return boolean
function value.is(candidate)
  return getmetatable(candidate) == Value
end

--- A tensor counts as a constant.
---@param what string
---@param candidate any
---@return ddprt.Value
function value.of(what, candidate)
  if value.is(candidate) then return candidate end
  if not tensor.is(candidate) then
    blame.raise("%s must be a value or a tensor, not %s", what, check.show(candidate))
  end
  return value.new(candidate, false)
end

--- Gives a parameter its first weights, unless it has some.
---@param self ddprt.Value
---@param generator ddprt.Generator?
---@return ddprt.Tensor
function value.data(self, generator)
  local parameter = self._parameter
  if not self._data and parameter then
    local weights = tensor.empty(parameter.shape, "f32", nil, "a parameter")
    parameter.initialize(weights, generator or generators.new "shared")
    self._data = weights
  end
  return self._data --[[@as ddprt.Tensor]]
end

--- A view of its numbers. A parameter's may be written, outside backward; a result's may not.
---@return ddprt.Tensor
function Value:tensor()
  check.self(self, Value, "tensor")
  return value.data(self):view()
end

--- The sizes as a new list, or the size of dimension `dim`.
---@param dim integer?
---@return any
function Value:shape(dim)
  check.self(self, Value, "shape")
  if self._data or dim then return value.data(self):shape(dim) end
  return { unpack(self._parameter and self._parameter.shape or {}) }
end

---@return number
function Value:item()
  check.self(self, Value, "item")
  return value.data(self):item()
end

return value
