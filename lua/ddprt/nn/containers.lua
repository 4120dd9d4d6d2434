--- Modules that join other modules, and the function that joins values.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local module = require "ddprt.nn.module"
local pairs = require "ddprt.base.pairs"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local containers = {}

--- The name of each function that makes a layer, for the error when a user passes one without calling it.
---@type table<function, string>
containers.constructors = {}

local LAYER = check.either(module.kind, check.callable)

---@param what string
---@param layer any
local function expect_layer(what, layer)
  local name = containers.constructors[layer]
  if name then blame.raise("%s is nn.%s itself; call it, as in nn.%s()", what, name, name) end
  check.value(what, layer, LAYER)
end

--- Runs modules, or plain functions, one after another.
---@param list (ddprt.Module|function)[]
---@return ddprt.Module
function containers.sequential(list)
  local fields, count = {}, 0
  for key, layer in pairs(check.value("nn.sequential: the argument", list, check.table)) do
    if type(key) ~= "number" then
      blame.raise("nn.sequential takes a plain list, without the key %s: nn.module takes named layers", check.show(key))
    end
    fields[key], count = layer, count + 1
  end
  for index = 1, count do
    expect_layer("nn.sequential: entry " .. index, fields[index])
  end
  function fields:forward(x)
    for index = 1, count do
      x = self[index](x)
    end
    return x
  end
  return module.new(fields)
end

--- body(x) + shortcut(x), or without a shortcut body(x) + x.
---@param body ddprt.Module|function
---@param shortcut ddprt.Module|function|nil
---@return ddprt.Module
function containers.residual(body, shortcut)
  expect_layer("nn.residual: the body", body)
  if shortcut ~= nil then expect_layer("nn.residual: the shortcut", shortcut) end
  local site = blame.site()
  return module.new {
    body = body,
    shortcut = shortcut,
    forward = function(self, x)
      local change = value.of("nn.residual: the body's result", self.body(x))
      local base = value.of("nn.residual: the shortcut's result", self.shortcut and self.shortcut(x) or x)
      local changed, kept = tensor.show_shape(change:shape()), tensor.show_shape(base:shape())
      if changed ~= kept then
        local other = self.shortcut and "its shortcut gives" or "its input, with no shortcut, has"
        blame.raise_at(site, "nn.residual: its body gives shape %s, but %s shape %s", changed, other, kept)
      end
      return change + base
    end,
  }
end

local ALONG = { dim = { kind = check.integer, default = 1 } }

--- Joins values end to end along `dim`, by default the first.
---@param list (ddprt.Value|ddprt.Tensor)[]
---@param options? { dim: integer? }
---@return ddprt.Value
function containers.cat(list, options)
  check.only_list("nn.cat", "the first argument", check.value("nn.cat: the first argument", list, check.table))
  local first = value.data(value.of("nn.cat: entry 1", list[1]))
  local dim = tensor.c_dim("nn.cat", first, check.options("nn.cat", options, ALONG).dim) + 1
  local parts, offsets, shape = {}, { 0 }, first:shape()
  for index, part in ipairs(list) do
    parts[index] = value.of("nn.cat: entry " .. index, part)
    shape[dim] = part:shape()[dim] or 0
    local given = tensor.show_shape(part:shape())
    if given ~= tensor.show_shape(shape) then
      local format = "nn.cat: entry %d has shape %s and entry 1 has %s, but they may differ only in dimension %d"
      blame.raise(format, index, given, tensor.show_shape(first:shape()), dim)
    end
    offsets[index + 1] = offsets[index] + shape[dim]
  end
  shape[dim] = offsets[#offsets]
  local result = tensor.empty(shape, "f32", first:device())
  for index, part in ipairs(parts) do
    result:narrow(dim, offsets[index], part:shape(dim)):copy(value.data(part)):close()
  end
  return tape.record(result, parts, function(gradient)
    for index, part in ipairs(parts) do
      local own = gradient:narrow(dim, offsets[index], offsets[index + 1] - offsets[index])
      tape.add_gradient(part, own)
      own:close()
    end
  end)
end

return containers
