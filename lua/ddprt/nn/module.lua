--- Modules: tables of parameters and other modules, with a forward function.
local arity = require "ddprt.base.arity"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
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
  if select("#", ...) > 0 and arity.is_unchecked(self.forward) then
    if getmetatable(x) == Module then blame.raise "call a layer with a dot, as in self.head(x), not a colon" end
    check.no_more("a built-in layer", 1, "for more, write a forward function with nn.module", x, ...)
  end
  return self:forward(tensor.is(x) and value.new(x, false) or x, ...)
end

module.kind = check.kind("a module, such as nn.sequential or nn.module makes", function(candidate)
  return getmetatable(candidate) == Module
end)

--- A module's `order`, unless that field holds something else, such as a layer or a polynomial's degree.
---@param fields table
---@return string[]
local function stated_order(fields)
  local order = rawget(fields, "order")
  return type(order) == "table" and type(rawget(order, 1)) == "string" and order or {}
end

--- Makes a module of `fields`: a `forward` function, and the parameters and modules that it uses, in tables or not. The
--- fields that are named in the list `order` come first in model order.
---@param fields table
---@return ddprt.Module
function module.new(fields)
  check.value("nn.module: the argument", fields, check.table)
  check.value("nn.module: its field forward", fields.forward, check.callable)
  check.only_list("nn.module", "order", stated_order(fields))
  for _, name in ipairs(stated_order(fields)) do
    if fields[name] == nil then
      blame.raise("nn.module: order lists %s, which is no field; %s", check.show(name), check.suggest(name, fields))
    end
  end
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
  local parameter = module.lazy_parameter(weights:shape(), function() end)
  parameter._data = tensor.empty(weights:shape(), "f32", nil, "a parameter"):copy(weights)
  return parameter
end

--- A value that is saved and exported with its model, but never trained. It starts as a copy of `contents` on the run's
--- device, in f32 or for integers in i64, and its layer updates it in place.
---@param contents ddprt.Tensor
---@return ddprt.Value
function module.buffer(contents)
  check.value("nn.buffer: the argument", contents, tensor.kind)
  local dtype = (tensor.is_float(contents) or contents:dtype() == "f64") and "f32" or "i64"
  local buffer = value.new(tensor.empty(contents:shape(), dtype, nil, "a buffer"):copy(contents), false)
  buffer._is_buffer = true
  return buffer
end

--- A module's keys: those in `order`, then list entries, then the rest by name. `weight` goes first, as in PyTorch.
---@param fields table
---@return (string|number)[]
local function keys_in_order(fields)
  local keys, is_listed = {}, {}
  for _, list in ipairs { stated_order(fields), { "weight" }, check.sorted_keys(fields) } do
    for _, key in ipairs(list) do
      if not is_listed[key] and (type(key) == "string" or type(key) == "number") then table.insert(keys, key) end
      is_listed[key] = true
    end
  end
  return keys
end

--- The built-in layers whose weights may have a role.
---@type table<ddprt.Module, "linear"|"embedding">
module.layer_kinds = setmetatable({}, { __mode = "k" })

--- Marks the embeddings' tables, and takes the last linear layer for the output. If that has a table's shape, it is a
--- language model's head, and counts as an embedding.
---@param parameters ddprt.NamedParameter[]
---@param layers ddprt.Module[] in model order
local function add_roles(parameters, layers)
  local roles, is_table_shape, output = {}, {}, nil
  for _, layer in ipairs(layers) do
    local weight = rawget(layer, "weight")
    if module.layer_kinds[layer] == "linear" then
      output = weight
    elseif value.is(weight) then
      roles[weight], is_table_shape[tensor.show_shape(weight:shape())] = "embedding", true
    end
  end
  for _, parameter in ipairs(parameters) do
    parameter.role = roles[parameter.value]
    if rawequal(parameter.value, output) then
      parameter.role = is_table_shape[tensor.show_shape(parameter.shape)] and "embedding" or "output"
    end
  end
end

--- `names` has `name` first, and then those by which it is tied or shared.
---@class ddprt.NamedParameter
---@field name string
---@field names string[]
---@field shape integer[]
---@field value ddprt.Value
---@field role ddprt.ParameterRole?

--- A model's parameters or buffers, in model order. List entries are named from 0.
---@param model ddprt.Module
---@param field_name "_parameter"|"_is_buffer" what a value must have, to be listed
---@return ddprt.NamedParameter[]
local function list_values(model, field_name)
  local found, names_of, taken, is_ancestor, layers = {}, {}, {}, {}, {}
  local function visit(field, name, depth)
    if type(field) ~= "table" or is_ancestor[field] then return end
    if not value.is(field) then
      check.depth("the model", depth)
      is_ancestor[field] = true
      if module.layer_kinds[field] then table.insert(layers, field) end
      for _, key in ipairs(keys_in_order(field)) do
        visit(rawget(field, key), (name and name .. "." or "") .. (type(key) == "number" and key - 1 or key), depth + 1)
      end
      is_ancestor[field] = nil
    elseif field._parameter or field._is_buffer then
      if taken[name] then
        local site = field._parameter and field._parameter.site or blame.site()
        blame.raise_at(site, "two %s are both named '%s'", field._parameter and "parameters" or "buffers", name)
      end
      local names = names_of[field] or {}
      taken[name], names_of[field], names[#names + 1] = true, names, name
      if #names == 1 and field[field_name] then
        found[#found + 1] = { name = name, names = names, shape = field:shape(), value = field }
      end
    end
  end
  visit(check.value("the model", model, module.kind), nil, 1)
  add_roles(found, layers)
  return found
end

--- A shared parameter is listed once, by its first name.
---@param model ddprt.Module
---@return ddprt.NamedParameter[]
function module.parameters(model)
  return list_values(model, "_parameter")
end

---@param model ddprt.Module
---@return ddprt.NamedParameter[]
function module.buffers(model)
  return list_values(model, "_is_buffer")
end

return module
