--- What the built-in layers share: initial weights, and checks whose errors name the layer and the line that made it.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local module = require "ddprt.nn.module"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local show_shape = tensor.show_shape

local layer = {}

--- A parameter that starts between -`bound` and `bound`.
---@param shape integer[]
---@param bound number
---@return ddprt.Value
function layer.uniform(shape, bound)
  return module.lazy_parameter(shape, function(weights, generator)
    generator:uniform(weights, -bound, bound)
  end)
end

---@param shape integer[]
---@param number number
---@return ddprt.Value
function layer.filled(shape, number)
  return module.lazy_parameter(shape, function(weights)
    weights:fill(number)
  end)
end

--- A layer's description for error messages: its call as the user wrote it, and that call's file and line.
---@class ddprt.Layer
---@field title string
---@field package site string?
local Layer = {}
Layer.__index = Layer

---@param name string
---@param ... number|integer[] the arguments that tell it from others of its kind
---@return ddprt.Layer
function layer.new(name, ...)
  local shown = {}
  for index, given in ipairs { ... } do
    shown[index] = type(given) == "table" and "{" .. table.concat(given, ", ") .. "}" or given
  end
  return setmetatable({ title = ("nn.%s(%s)"):format(name, table.concat(shown, ", ")), site = blame.site() }, Layer)
end

---@param format string of what follows the title
---@param ... any
function Layer:raise(format, ...)
  blame.raise_at(self.site, "%s" .. format, self.title, ...)
end

---@param x ddprt.Value
---@param needed string
function Layer:refuse(x, needed)
  self:raise(" needs %s, but got %s of shape %s", needed, value.data(x):dtype(), show_shape(x:shape()))
end

---@param given any
---@return ddprt.Value
function Layer:input(given)
  return value.is(given) and given or value.of(self.title .. ": the input", given)
end

---@param shape integer[]
---@param sizes integer[]
---@return boolean
local function ends_in(shape, sizes)
  for back = 0, #sizes - 1 do
    if shape[#shape - back] ~= sizes[#sizes - back] then return false end
  end
  return true
end

--- The input as a value, if it is floats whose shape ends in `sizes`.
---@param given any
---@param sizes integer[]
---@return ddprt.Value
function Layer:floats(given, sizes)
  local x = self:input(given)
  if not (tensor.is_float(value.data(x)) and ends_in(x:shape(), sizes)) then
    local ending = #sizes == 1 and " whose last dimension is " .. sizes[1]
      or " whose shape ends in " .. show_shape(sizes)
    self:refuse(x, "floats" .. (#sizes > 0 and ending or ""))
  end
  return x
end

--- A parameter of the layer's module, which the user may have replaced to tie it to another.
---@param owner ddprt.Module
---@param name string
---@param shape integer[]
---@return ddprt.Value
function Layer:parameter(owner, name, shape)
  local found = owner[name]
  local own = value.is(found) and found:shape()
  if not (own and #own == #shape and ends_in(own, shape)) then
    local what = own and "one of shape " .. show_shape(own) or check.show(found)
    self:raise(": its %s must be a parameter of shape %s, not %s", name, show_shape(shape), what)
  end
  return found
end

return layer
