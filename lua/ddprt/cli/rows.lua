--- The rows of `compare` and `replay`, whose flags may repeat.
local rows = {}

--- Each part is the text of its flag.
---@alias ddprt.Row { method: string?, hook: string?, policy: string?, optimizer: string? }

--- Every hook under every policy.
---@param hooks string[]
---@param policies string[]
---@return ddprt.Row[]
local function crossed(hooks, policies)
  local found = {}
  for policy = 1, math.max(1, #policies) do
    for hook = 1, math.max(1, #hooks) do
      table.insert(found, { hook = hooks[hook], policy = policies[policy] })
    end
  end
  return found
end

--- Each method, and each hook under each policy, in the order given; and all of those under each optimizer.
---@param flags table
---@param typed ddprt.TypedFlag[]
---@return ddprt.Row[]
function rows.of(flags, typed)
  local policies, optimizers, listed, all = flags.policies or {}, flags.optimizers or {}, {}, {}
  local waiting = crossed(flags.hooks, policies)
  local at_once = #flags.hooks > 0 and #policies > 0 and #waiting or 1
  for _, flag in ipairs(typed) do
    if flag.name == "--method" then table.insert(listed, { method = flag.value }) end
    for _ = 1, (flag.name == "--hook" or flag.name == "--policy" and #policies > 0) and at_once or 0 do
      listed[#listed + 1] = table.remove(waiting, 1)
    end
  end
  for index = 1, math.max(1, #optimizers) do
    for _, row in ipairs(listed[1] and listed or waiting) do
      table.insert(all, { method = row.method, hook = row.hook, policy = row.policy, optimizer = optimizers[index] })
    end
  end
  return all
end

return rows
