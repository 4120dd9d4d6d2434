local check = require "ddprt.base.check"
local show = require "ddprt.show"

--- By their name in `ddprt`, with how to pick one.
local GROUPS = {
  { "hooks", "Hooks (--hook)" },
  { "policies", "Policies (--policy)" },
  { "optim", "Optimizers (--optimizer)" },
  { "methods", "Methods (--method)" },
}

--- The constructors that check the options also describe them, so the list cannot drift.
---@param constructors table<string, ddprt.Constructor>
---@return table[]
local function describe(constructors)
  local described = {}
  for index, name in ipairs(check.sorted_keys(constructors)) do
    local constructor, options = constructors[name], {}
    for position, key in ipairs(check.sorted_keys(constructor.options)) do
      local option = constructor.options[key]
      options[position] = { name = key, default = option.default, expected = option.kind.expected, help = option.help }
    end
    described[index] = { name = name, help = constructor.help, arguments = constructor.arguments, options = options }
  end
  return described
end

---@param title string
---@param described table[]
local function print_group(title, described)
  print(title)
  for _, entry in ipairs(described) do
    print(("  %s%s: %s"):format(entry.name, entry.arguments or (#entry.options > 0 and "{...}" or ""), entry.help))
    local rows = {}
    for index, option in ipairs(entry.options) do
      local default = option.default == nil and "" or " = " .. check.show(option.default)
      rows[index] = { "      " .. option.name .. default, ("%s (%s)"):format(option.help, option.expected) }
    end
    if #rows > 0 then print(show.table(rows, true)) end
  end
  print()
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt list [--json]"
    parser:description "Lists the built-in hooks, policies, optimizers and methods, with their options and defaults."
    shared.json(parser)
  end,
  works_without_mpi = true,
  run = function(flags)
    local ddprt, all = require "ddprt", {}
    for _, group in ipairs(GROUPS) do
      all[group[1]] = describe(ddprt[group[1]] --[[@as table]])
      if not flags.json then print_group(group[2], all[group[1]]) end
    end
    return all
  end,
}
