--- How a built-in hook, policy or optimizer is declared, and how a user's value is taken as a hook or a policy.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"

local builtin = {}

---@class ddprt.Declaration
---@field name string
---@field role "hook"|"policy"|"optimizer"
---@field help string
---@field options? table<string, ddprt.Option> its one argument is a table of these
---@field arguments? string otherwise, what its arguments are; `make` then gets them as they come
---@field make fun(...: any): any

--- By constructor.
---@type table<function, ddprt.Declaration>
builtin.declarations = {}

--- Returns the constructor that users call.
---@param declaration ddprt.Declaration
---@return function
function builtin.declare(declaration)
  local function construct(...)
    if declaration.arguments then return (blame.note_origin(declaration.make(...))) end
    if select("#", ...) > 1 then blame.raise("%s takes one table of options", declaration.name) end
    return (blame.note_origin(declaration.make(check.options(declaration.name, (...), declaration.options or {}))))
  end
  builtin.declarations[construct] = declaration
  return construct
end

--- A constructor that was not called stands for its defaults.
---@param what string
---@param value any
---@param role string
---@return any
local function with_defaults(what, value, role)
  local declaration = builtin.declarations[value]
  if not declaration then return value end
  if declaration.role ~= role then
    blame.raise("%s must be a %s, but %s is a %s", what, role, declaration.name, declaration.role)
  end
  return value()
end

---@param what string
---@param value any
---@return ddprt.Hook
function builtin.as_hook(what, value)
  return check.value(
    what,
    with_defaults(what, value, "hook"),
    check.kind("a function(bucket, state)", check.callable.test)
  )
end

---@param what string
---@param value any
---@return ddprt.Optimizer
function builtin.as_optimizer(what, value)
  return check.value(
    what,
    with_defaults(what, value, "optimizer"),
    check.kind("a function(bucket, state)", check.callable.test)
  )
end

local FUNCTION = { kind = check.callable }
local POLICY =
  { on_start = FUNCTION, on_gradients = FUNCTION, on_weights = FUNCTION, on_step = FUNCTION, on_finish = FUNCTION }

---@param what string
---@param value any
---@return ddprt.Policy
function builtin.as_policy(what, value)
  local policy =
    check.value(what, with_defaults(what, value, "policy"), check.kind("a table of functions", check.table.test))
  check.options(what, policy, POLICY, function(name)
    return type(policy[name]) == "function" and blame.origin(policy[name]) or nil
  end)
  return policy
end

return builtin
