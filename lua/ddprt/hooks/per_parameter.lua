--- Picks a hook by parameter name. The parameters of a bucket that one rule matches make one call of its hook.
local ddprt = require "ddprt"
local check = ddprt.check

local PAIR = check.kind("a pair {pattern, hook}", function(rule)
  return check.list.test(rule) and #rule == 2
end)
local RULES = check.kind("a list of pairs {pattern, hook}", check.list.test)

--- Lua reads a pattern only as far as it matches, so a mistake may first show on a parameter's name.
---@param name string
---@param pattern string
---@return boolean
local function matches(name, pattern)
  local ok, found = pcall(string.find, name, pattern)
  if not ok then check.fail(("per_parameter: %s is not a Lua pattern: %s"):format(check.show(pattern), found)) end
  return found ~= nil
end

return ddprt.hook {
  name = "per_parameter",
  help = "the hook of the first pattern that a parameter's name matches, else the exact mean",
  arguments = "{ {pattern, hook}, ... }",
  make = function(rules)
    local patterns, hooks = {}, {}
    for index, rule in ipairs(check.value("per_parameter: the argument", rules, RULES)) do
      check.value(("per_parameter: rule %d"):format(index), rule, PAIR)
      patterns[index] = check.value(("per_parameter: the pattern of rule %d"):format(index), rule[1], check.string)
      hooks[index] = check.hook(("per_parameter: the hook of rule %d"):format(index), rule[2])
      matches(rule[1], rule[1]) -- finds most mistakes in the pattern now
    end
    patterns[#rules + 1], hooks[#rules + 1] = "", ddprt.hooks.allreduce() -- the empty pattern matches all
    return function(bucket)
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
  end,
}
