--- Gives parameters different optimizers, or one optimizer with different options.
local ddprt = require "ddprt"
local check = ddprt.check

local GROUP = check.kind("a pair such as { 'bias', optimizer }", function(group)
  return check.list.test(group) and #group == 2
end)

--- The last group may have no `which`, and then gets the rest.
---@alias ddprt.Group { which: ddprt.Selector?, optimizer: ddprt.Optimizer|ddprt.Made, lr: any }

---@param given any
---@return ddprt.Group[]
local function read_groups(given)
  check.value("groups: the argument", given, check.list)
  if #given == 0 then check.fail "groups needs an optimizer: groups { { which, optimizer }, ..., rest }" end
  local groups = {}
  for index, entry in ipairs(given) do
    local what, which = ("groups: group %d"):format(index), nil
    if index < #given or not check.callable.test(entry) then
      which = check.value(what .. ": the selector", check.value(what, entry, GROUP)[1], check.selector)
      entry = entry[2]
    end
    local optimizer = check.optimizer(what .. ": the optimizer", entry)
    -- The last one's rate is the job's.
    local lr = index < #given and type(optimizer) == "table" and optimizer.given_lr or nil
    groups[index] = { which = which, optimizer = optimizer, lr = lr }
  end
  return groups
end

---@param groups ddprt.Group[]
---@param name string
---@param shape integer[]
---@param role ddprt.ParameterRole?
---@return integer?
local function group_of(groups, name, shape, role)
  for index, group in ipairs(groups) do
    if not group.which or ddprt.picks(group.which, name, shape, role) then return index end
  end
end

--- By group, the names of its parameters in this bucket.
---@param groups ddprt.Group[]
---@param bucket ddprt.Bucket
---@return table<integer, string[]>
local function share_out(groups, bucket)
  local names, gradients, roles = {}, bucket:gradients(), bucket:roles()
  for position, name in ipairs(bucket:names()) do
    local index = group_of(groups, name, gradients[position]:shape(), roles[name]) or 0
    if index == 0 then check.fail(("groups: no group picks '%s': end the list with an optimizer"):format(name)) end
    names[index] = names[index] or {}
    table.insert(names[index], name)
  end
  return names
end

---@param groups ddprt.Group[]
---@param parameters ddprt.NamedParameter[]
---@return string layout
local function check_parameters(groups, parameters)
  local has_any, chosen = {}, {}
  for position, parameter in ipairs(parameters) do
    chosen[position] = group_of(groups, parameter.name, parameter.shape, parameter.role) or 0
    has_any[chosen[position]] = true
  end
  for index, group in ipairs(groups) do
    check.picks(("groups: group %d"):format(index), group.which, parameters)
    if group.which and not has_any[index] then
      check.warn(("groups: group %d has no parameter: it picks none, or earlier groups have them"):format(index))
    end
  end
  return table.concat(chosen, " ")
end

return ddprt.optimizer {
  name = "groups",
  guarded = true,
  help = "gives each parameter the first optimizer that picks it, and the others to the last",
  arguments = "{ { which, optimizer }, ..., rest }",
  make = function(given)
    local groups, wrapped, shared_out = read_groups(given), {}, setmetatable({}, { __mode = "k" })
    for index, group in ipairs(groups) do
      wrapped[index] = group.optimizer
    end
    local function update(bucket)
      shared_out[bucket] = shared_out[bucket] or share_out(groups, bucket)
      for index, group in ipairs(groups) do
        local names = shared_out[bucket][index]
        if names then bucket:update(group.optimizer, { names = names, lr = group.lr }) end
      end
    end
    return update,
      {
        wraps = wrapped,
        prepare = update,
        check_parameters = function(parameters)
          return check_parameters(groups, parameters)
        end,
      }
  end,
}
