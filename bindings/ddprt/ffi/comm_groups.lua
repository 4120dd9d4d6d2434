--- Communicators of some of the ranks.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local communicator = require "ddprt.ffi.communicator"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

---@class ddprt.Comm
local Comm = communicator.methods

--- The world's ranks that are in this rank's part, ordered by their keys.
---@param whole ddprt.Comm
---@param choices integer[][] each rank's color and key
---@return integer[]
local function members_of_part(whole, choices)
  local members, keys = {}, {}
  for index, member in ipairs(whole._members) do
    if choices[index][1] == choices[whole.rank + 1][1] then
      members[#members + 1], keys[member] = member, choices[index][2]
    end
  end
  table.sort(members, function(a, b)
    return keys[a] < keys[b]
  end)
  return members
end

--- Exchanges each rank's color and key, and returns them by rank. Equal answers give the same communicators again, so a
--- hook may ask for its group at every step.
---@param self ddprt.Comm
---@param what string
---@param color integer
---@param key integer
---@return ddprt.Comm?
---@return integer[][] choices
local function split(self, what, color, key)
  local table_of_choices = tensor.empty({ self.size, 2 }, "i64", "cpu"):fill(0)
  table_of_choices:narrow(1, self.rank, 1):copy(values.from_lists({ color, key }, "i64", "cpu"))
  local plan = values.to_bytes(communicator.overhead_allreduce(self, what, table_of_choices, "sum"))
  local choices = table_of_choices:totable()
  if self._parts[plan] == nil then
    local subject = { text = what, is_overhead = true }
    local group = collective.group_of(collective.start(what, subject, "split", self, color, key))
    self._parts[plan] = group and communicator.wrap(group, members_of_part(self, choices), self._rank_state) or false
  end
  local part = self._parts[plan] or nil
  return part and self.wire and part:with_wire(self.wire) or part, choices
end

--- Returns the communicator of the ranks that gave the same `color`, in their order here; nil for nil.
---@param color integer?
---@return ddprt.Comm?
function Comm:split(color)
  if color ~= nil then check.value("split: the color", color, check.whole_between(0, 2 ^ 31 - 1)) end
  return (split(self, "split", color or -1, self.rank))
end

--- Returns the communicator of `ranks`, in that order; nil on the others. Every rank calls it, each member of a group
--- with the same list.
---@param ranks integer[]
---@return ddprt.Comm?
function Comm:group(ranks)
  local positions = {}
  check.only_list("group", "the ranks", check.value("group: the ranks", ranks, check.table))
  for index = 1, #ranks do
    local rank = check.value("group: each rank", ranks[index], check.whole_between(0, self.size - 1))
    if positions[rank] then blame.raise("group: rank %d is listed twice", rank) end
    positions[rank] = index
  end
  if #ranks == 0 then blame.raise "group needs a list of ranks" end
  local part, choices = split(self, "group", positions[self.rank] and ranks[1] or -1, positions[self.rank] or 0)
  if not part then return nil end
  for rank = 0, self.size - 1 do
    local color, position = unpack(choices[rank + 1])
    if (color == ranks[1] and position or nil) ~= positions[rank] then
      blame.raise("group: this rank listed {%s}, but rank %d listed another group", table.concat(ranks, ", "), rank)
    end
  end
  return part
end
