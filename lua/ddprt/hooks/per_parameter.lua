--- Picks a hook by parameter name. The parameters of a bucket that one rule matches make one call of its hook.
local allreduce = require "ddprt.hooks.allreduce"
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"

local PAIR = check.kind("a pair {pattern, hook}", function(rule)
  return type(rule) == "table" and #rule == 2 and #check.sorted_keys(rule) == 2
end)
local RULES = check.kind("a list of pairs {pattern, hook}", function(rules)
  return type(rules) == "table" and #check.sorted_keys(rules) == #rules
end)

--- Lua reads a pattern only as far as it matches, so a mistake may first show on a parameter's name.
---@param name string
---@param pattern string
---@return boolean
local function matches(name, pattern)
  local is_sound, found = pcall(string.find, name, pattern)
  if not is_sound then blame.raise("per_parameter: %s is not a Lua pattern: %s", check.show(pattern), found) end
  return found ~= nil
end

---@param bucket ddprt.Bucket
---@param patterns string[] of which the last matches every name
---@param hooks ddprt.Hook[]
local function reduce(bucket, patterns, hooks)
  local groups = {}
  for _, name in ipairs(bucket:sources()) do
    local rule = 1
    while not matches(name, patterns[rule]) do
      rule = rule + 1
    end
    groups[rule] = groups[rule] or {}
    table.insert(groups[rule], name)
  end
  for rule, hook in ipairs(hooks) do
    if groups[rule] then bucket:call(rule, hook, { names = groups[rule] }) end
  end
end

---@type fun(rules: { [1]: string, [2]: ddprt.Hook }[]): ddprt.Hook
return declare.hook {
  name = "per_parameter",
  help = "the hook of the first pattern that a parameter's name matches, else the exact mean",
  arguments = "{ {pattern, hook}, ... }",
  make = function(rules)
    local patterns, hooks = {}, {}
    for index, rule in ipairs(check.value("per_parameter: the argument", rules, RULES)) do
      check.value(("per_parameter: rule %d"):format(index), rule, PAIR)
      patterns[index] = check.value(("per_parameter: the pattern of rule %d"):format(index), rule[1], check.string)
      hooks[index] = declare.as_hook(("per_parameter: the hook of rule %d"):format(index), rule[2])
      matches(rule[1], rule[1])
    end
    patterns[#rules + 1], hooks[#rules + 1] = "", allreduce()
    return function(bucket)
      reduce(bucket, patterns, hooks)
    end
  end,
}
