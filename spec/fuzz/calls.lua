--- Every function in the `ddprt` table and every method of the live objects, and how to call each.
local check = require "ddprt.base.check"
local ddprt = require "ddprt"
local declare = require "ddprt.declare"
local subjects = require "spec.fuzz.subjects"

local function split(text, separator)
  local parts = {}
  for part in text:gmatch("[^\n" .. separator .. "]+") do
    parts[#parts + 1] = part:match "^%s*(%S.-)%s*$"
  end
  return parts
end

local compiled = setmetatable({}, {
  __index = function(known, source)
    known[source] = setfenv(assert(loadstring("return " .. source)), subjects.scope)
    return known[source]
  end,
})

local function build(argument)
  if type(argument) == "string" then return (compiled[argument]()) end
  local options = {}
  for _, key in ipairs(check.sorted_keys(argument)) do
    options[key] = compiled[argument[key]]()
  end
  return options
end

local function parse(call)
  local arguments = split(call, "|")
  for place, argument in ipairs(arguments) do
    if argument:find "^[%w_]+ = " then
      arguments[place] = {}
      for _, field in ipairs(split(argument, ";")) do
        arguments[place][field:match "^%S+"] = field:match "= (.*)"
      end
    end
  end
  return arguments
end

local function copy(map)
  local new = {}
  for key, value in pairs(map) do
    new[key] = value
  end
  return new
end

local function without_object(use)
  use()
end

local function walk(add, path, module)
  for _, key in ipairs(check.sorted_keys(module)) do
    local member = module[key]
    if type(member) == "function" or declare.is_constructor(member) then
      add(path .. "." .. key, member, without_object, subjects.USES[path])
    elseif type(member) == "table" and path ~= "ddprt.check" then -- its tables are kinds
      walk(add, path .. "." .. key, member)
    end
  end
end

local OPERATORS = { __add = true, __sub = true, __mul = true, __div = true, __pow = true, __unm = true }

local function methods_of(object)
  if ddprt.is_tensor(object) then return require("ddprt.ffi.tensor").methods end
  local methods, class = copy(object), getmetatable(object)
  while type(class) == "table" do
    for _, source in ipairs { class, type(rawget(class, "__index")) == "table" and class.__index or nil } do
      for key, member in pairs(source) do
        methods[key] = methods[key] or member
      end
    end
    class = getmetatable(class)
  end
  return methods
end

local function walk_object(add, name, with)
  local methods, fields
  with(function(object)
    methods, fields = methods_of(object), type(object) == "table" and object or {}
  end)
  for _, key in ipairs(check.sorted_keys(methods)) do
    local is_public = type(methods[key]) == "function" and (OPERATORS[key] or not key:find "^_")
    if is_public and rawget(fields, key) then
      add(name .. "." .. key, function(...)
        return fields[key](...)
      end, function(use)
        with(function(object)
          fields = object
          return use()
        end)
      end)
    elseif is_public then
      add(name .. ":" .. key, methods[key], with)
    end
  end
end

--- Calls `add(name, called, with, use_result)` for each. `with(use)` calls `use` on the object whose method this is, or
--- on nothing. It writes files in the working folder.
local function each(add)
  subjects.write_files()
  walk(add, "ddprt", require "spec.support.load_all"(ddprt))
  walk_object(add, "tensor", subjects.OBJECTS.tensor) -- first, since a method that is met again gets fewer tries
  for _, name in ipairs(check.sorted_keys(subjects.OBJECTS)) do
    if name ~= "tensor" then walk_object(add, name, subjects.OBJECTS[name]) end
  end
end

--- The arguments of a valid call, if subjects.lua has one.
local function valid(name)
  local known = subjects.CALLS[name] or subjects.CALLS[name:match "[%w_]+$"]
  return known and parse(known)
end

return { build = build, copy = copy, each = each, split = split, valid = valid }
