--- `ddprt.check`: the checks of options and arguments that hooks, policies and optimizers make. Errors name the user's
--- line.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local declare = require "ddprt.declare"
local options = require "ddprt.declare.options"
local say = require "ddprt.say"
local selector = require "ddprt.declare.selector"

local KIND = options.KIND

local public = {
  boolean = check.boolean,
  callable = declare.CALLABLE,
  count = check.count,
  not_negative = check.not_negative,
  positive = check.positive,
  selector = selector.kind,
  string = check.string,
  table = check.table,
  whole = check.whole,
  show = check.show,
}

public.share = check.finite("a number from 0 to 1", function(share)
  return share >= 0 and share <= 1
end)

public.list = check.kind("a list", function(list)
  return type(list) == "table" and #check.sorted_keys(list) == #list
end)

--- The values that pass `test`.
---@param expected string describes them, as in "2, 4 or 8"
---@param test fun(value: any): any
---@return ddprt.Kind
function public.kind(expected, test)
  check.value("check.kind: the description", expected, check.string)
  return check.kind(expected, check.value("check.kind: the test", test, check.callable))
end

--- The finite numbers that pass `test`.
---@param expected string
---@param test fun(value: number): any
---@return ddprt.Kind
function public.number(expected, test)
  check.value("check.number: the description", expected, check.string)
  return check.finite(expected, check.value("check.number: the test", test, check.callable))
end

---@param first ddprt.Kind
---@param second ddprt.Kind
---@return ddprt.Kind
function public.either(first, second)
  return check.either(check.value("check.either: each", first, KIND), check.value("check.either: each", second, KIND))
end

--- Returns the value, or raises "`what` must be ...".
---@generic T
---@param what string
---@param value T
---@param kind ddprt.Kind
---@return T
function public.value(what, value, kind)
  check.value("check.value: the name", what, check.string)
  return (check.value(what, value, check.value("check.value: the kind", kind, KIND)))
end

--- Returns the given options, with defaults for the rest.
---@param owner string
---@param given table?
---@param declared table<string, ddprt.DeclaredOption>
---@return table<string, any>
function public.options(owner, given, declared)
  check.value("check.options: the owner", owner, check.string)
  check.value("check.options: the declarations", declared, check.table)
  return (options.read(owner, given, options.declare(owner, declared)))
end

--- For wrappers: returns the value as a hook. A constructor stands for its defaults.
---@param what string
---@param value any
---@return ddprt.Hook
function public.hook(what, value)
  return (declare.as_hook(check.value("check.hook: the name", what, check.string), value))
end

---@param what string
---@param value any
---@return ddprt.Policy
function public.policy(what, value)
  return (declare.as_policy(check.value("check.policy: the name", what, check.string), value))
end

--- Raises at the user's line, or at the first line of `culprit`, a function whose result is wrong.
---@param message string
---@param culprit function?
function public.fail(message, culprit)
  check.value("check.fail: the message", message, check.string)
  if culprit ~= nil then check.value("check.fail: the culprit", culprit, declare.CALLABLE) end
  blame.raise_at(culprit and blame.origin(culprit) or blame.site(), "%s", message)
end

--- Prints a warning on rank 0.
---@param message string
function public.warn(message)
  say("warning: %s", check.value("check.warn: the message", message, check.string))
end

return check.strict("ddprt.check", public)
