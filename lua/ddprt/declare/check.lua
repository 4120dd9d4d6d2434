--- `ddprt.check`: the checks of options and arguments that hooks, policies and optimizers make. Errors name the user's
--- line.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local declare = require "ddprt.declare"
local options = require "ddprt.declare.options"
local pairs = require "ddprt.base.pairs"
local say = require "ddprt.say"
local selector = require "ddprt.declare.selector"

local KIND = options.KIND

---@class ddprt.Check
---@field kind fun(expected: string, test: fun(value: any): any): ddprt.Kind
---@field number fun(expected: string, test: fun(value: number): any): ddprt.Kind
---@field hook fun(what: string, value: any): ddprt.Hook
---@field policy fun(what: string, value: any): ddprt.Policy
---@field optimizer fun(what: string, value: any): ddprt.Optimizer
local public = {
  boolean = check.boolean,
  callable = declare.CALLABLE,
  count = check.count,
  not_negative = check.not_negative,
  positive = check.positive,
  selector = selector.kind,
  share = check.share,
  string = check.string,
  table = check.table,
  whole = check.whole,
  show = check.show,
}

public.list = check.kind("a list", function(list)
  return type(list) == "table" and #check.sorted_keys(list) == #list
end)

local PARAMETERS = check.kind("a list of tables, each with a name and a shape", function(parameters)
  for _, entry in ipairs(public.list.test(parameters) and parameters or { false }) do
    if type(entry) ~= "table" or type(entry.name) ~= "string" or not public.list.test(entry.shape) then return false end
  end
  return true
end)

-- Each makes a kind from a description, such as "2, 4 or 8", and a test. `number` also needs a finite number.
for name, make in pairs { kind = check.kind, number = check.finite } do
  public[name] = function(expected, test)
    check.value("check." .. name .. ": the description", expected, check.string)
    return make(expected, check.value("check." .. name .. ": the test", test, check.callable))
  end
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
  return (options.read(owner, given, options.declare(owner, declared, declare.CALLABLE)))
end

-- For wrappers: each returns the value as a hook, a policy or an optimizer. A constructor stands for its defaults.
for _, role in ipairs { "hook", "policy", "optimizer" } do
  public[role] = function(what, value)
    return (declare["as_" .. role](check.value("check." .. role .. ": the name", what, check.string), value))
  end
end

--- For an optimizer's `check_parameters`: raises if one of a selector's patterns matches no parameter.
---@param what string
---@param which ddprt.Selector?
---@param parameters ddprt.NamedParameter[]
function public.picks(what, which, parameters)
  check.value("check.picks: the name", what, check.string)
  if which ~= nil then check.value("check.picks: the selector", which, selector.kind) end
  selector.expect_matches(what, which, check.value("check.picks: the parameters", parameters, PARAMETERS))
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
