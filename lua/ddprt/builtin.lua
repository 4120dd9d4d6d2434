--- How a built-in hook, policy or optimizer is declared, and how a user's value is taken as a hook or a policy.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

local builtin = {}

---@class ddprt.Declaration
---@field name string
---@field role "hook"|"policy"|"optimizer"
---@field help string
---@field options? table<string, ddprt.Option> its one argument is a table of these
---@field arguments? string otherwise, what its arguments are; `make` then gets them as they come
---@field make fun(...: any): any, ddprt.Hook? it may also return a user's hook that the result calls
---@field replicas_differ? boolean
---@field rollback? boolean

--- By constructor.
---@type table<function, ddprt.Declaration>
builtin.declarations = {}

---@class ddprt.Recipe
---@field declaration ddprt.Declaration
---@field arguments any[] the checked options, if the built-in takes options
---@field replicas_differ boolean whether it, or a hook inside it, leaves the ranks with different results on purpose
---@field has_rollback boolean whether a skipped step undoes what it wrote

--- What each built-in hook, policy and optimizer was made from.
---@type table<any, ddprt.Recipe?>
builtin.recipes = setmetatable({}, { __mode = "k" })

--- Whether one of the hooks among a wrapper's arguments leaves the replicas different.
---@param arguments table
---@param depth integer of the tables to look into
---@return boolean
local function any_differs(arguments, depth)
  for _, argument in pairs(arguments) do
    local known = builtin.recipes[argument] or builtin.declarations[argument]
    if known and known.replicas_differ then return true end
    if not known and type(argument) == "table" and depth > 0 and any_differs(argument, depth - 1) then return true end
  end
  return false
end

--- Returns the constructor that users call.
---@param declaration ddprt.Declaration
---@return function
function builtin.declare(declaration)
  local limited = declaration.arguments and check.limited(declaration.name, declaration.make) or declaration.make
  local function make(...)
    local arguments, made, inner = { ... }, limited(...)
    arguments[#arguments + 1] = inner
    builtin.recipes[made] = {
      declaration = declaration,
      arguments = arguments,
      replicas_differ = declaration.role == "hook" and (declaration.replicas_differ or any_differs(arguments, 2)),
      has_rollback = declaration.rollback ~= false and (builtin.recipes[inner] or {}).has_rollback ~= false,
    }
    return made
  end
  local function construct(...)
    if declaration.arguments then return (blame.note_origin(make(...))) end
    if select("#", ...) > 1 then blame.raise("%s takes one table of options", declaration.name) end
    return (blame.note_origin(make(check.options(declaration.name, (...), declaration.options or {}))))
  end
  builtin.declarations[construct] = declaration
  return construct
end

--- The default `on_gradients`.
---@param bucket ddprt.Bucket
function builtin.only_reduce(bucket)
  bucket:reduce()
end

---@param policy ddprt.Policy
---@return boolean
function builtin.only_reduces(policy)
  return (policy.on_gradients or builtin.only_reduce) == builtin.only_reduce
end

--- By a policy's `on_start`: does what the policy put off in the run's last step, if the run is extended after all.
---@type table<function, fun(run: ddprt.Run, state: table)?>
builtin.catch_ups = setmetatable({}, { __mode = "k" })

--- Why a hook cannot go inside `error_feedback`, where that is known as soon as it is made.
---@type table<ddprt.Hook, string?>
builtin.refuses_feedback = setmetatable({}, { __mode = "k" })

--- For a hook with the option `error_feedback`: notes whether that is on.
---@param name string
---@param options { error_feedback: boolean }
---@param hook ddprt.Hook
---@return ddprt.Hook hook
function builtin.with_own_feedback(name, options, hook)
  if options.error_feedback then
    builtin.refuses_feedback[hook] = name .. " has error feedback of its own: give it error_feedback = false"
  end
  return hook
end

--- For a wrapper: notes that it is fit for `error_feedback` only if all its inner hooks are.
---@param inner ddprt.Hook[]
---@param wrapper ddprt.Hook
---@return ddprt.Hook wrapper
function builtin.wrapping(inner, wrapper)
  for _, hook in ipairs(inner) do
    builtin.refuses_feedback[wrapper] = builtin.refuses_feedback[wrapper] or builtin.refuses_feedback[hook]
  end
  return wrapper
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

local OF_A_BUCKET = check.kind("a function(bucket, state)", check.callable.test)

---@param what string
---@param value any
---@return ddprt.Hook
function builtin.as_hook(what, value)
  return check.value(what, with_defaults(what, value, "hook"), OF_A_BUCKET)
end

---@param what string
---@param value any
---@return ddprt.Optimizer
function builtin.as_optimizer(what, value)
  return check.value(what, with_defaults(what, value, "optimizer"), OF_A_BUCKET)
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
