--- Reads the options that a user declares, and checks given values against them.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

local options = {}

---@class ddprt.DeclaredOption
---@field default? any
---@field help? string
---@field kind? ddprt.Kind by default, the type of the default
---@field required? boolean

options.KIND = check.kind("a kind, such as ddprt.check.count", function(kind)
  return type(kind) == "table" and type(rawget(kind, "test")) == "function" and type(kind.expected) == "string"
end)

local ANY = check.kind("anything", function()
  return true
end)
local OF_TYPE = { number = check.number, string = check.string, boolean = check.boolean, table = check.table }

local AN_OPTION = check.kind("a table such as { default = 0.01, help = '...' }", check.table.test)
local OPTION = {
  default = { kind = ANY },
  help = { kind = check.string },
  kind = { kind = options.KIND },
  required = { kind = check.boolean },
}

--- Returns a checked copy of the declarations, in which every option has a kind.
---@param owner string
---@param declared table<string, ddprt.DeclaredOption>
---@param callable ddprt.Kind of functions, and of the hooks and schedules that stand for them
---@return table<string, ddprt.DeclaredOption>
function options.declare(owner, declared, callable)
  local all = {}
  for _, name in ipairs(check.sorted_keys(declared)) do
    local what = ("%s: the option %s"):format(owner, check.value(owner .. ": an option's name", name, check.string))
    local option = check.options(what, check.value(what, declared[name], AN_OPTION), OPTION)
    option.kind = option.kind or callable.test(option.default) and callable or OF_TYPE[type(option.default)] or ANY
    if option.default ~= nil then check.value(what .. ": the default", option.default, option.kind) end
    all[name] = option
  end
  return all
end

--- Returns the given options, with defaults for the rest.
---@param owner string
---@param given any
---@param declared table<string, ddprt.DeclaredOption> from `options.declare`
---@return table<string, any>
function options.read(owner, given, declared)
  local chosen = check.options(owner, given, declared --[[@as table]])
  for _, name in ipairs(check.sorted_keys(declared)) do
    if declared[name].required and chosen[name] == nil then blame.raise("%s needs a %s", owner, name) end
  end
  return chosen
end

return options
