--- What each rank puts into a step's gradients: how many terms its loss is the mean of, and which parameters it left
--- unused. The ranks exchange these only where they average gradients, so ranks that train apart send nothing.
local agreement = require "ddprt.sync.agreement"
local comm = require "ddprt.ffi.comm"
local next = require("ddprt.base.next").interpreted
local values = require "ddprt.ffi.values"

local PURPOSE = "the count of the loss's terms"

--- One rank's, or that of the ranks of a communicator together.
---@class ddprt.Contribution
---@field count number? for each rank; nil where the gradients come from no loss
---@field unused table<string, boolean> by parameter name
---@field comm ddprt.Comm?
---@field wider table<any, ddprt.Contribution> by communicator
---@field sums ddprt.Handle? while they travel

---@class ddprt.Contributions
---@field own ddprt.Contribution
---@field groups table<any, ddprt.Comm> whose ranks have joined in this step: in order, and by communicator
---@field names string[] of all parameters
---@field package joined table<integer, ddprt.Contribution> by bucket: of the ranks that have had a say in its gradients
---@field package averaged table<integer, ddprt.Contribution> by bucket: of those whose mean it now holds
local Contributions = {}
Contributions.__index = Contributions

function Contributions:begin_step()
  self.own, self.joined, self.averaged, self.groups = { unused = {}, wider = {} }, {}, {}, {}
end

---@param part ddprt.Contribution
---@param communicator ddprt.Comm
---@return ddprt.Contribution
local function start_joining(part, communicator)
  if part.comm and rawequal(part.comm._plain, communicator._plain) then return part end
  local whole = part.wider[communicator._plain]
  if whole then return whole end
  whole = { count = part.count, unused = part.unused, comm = communicator, wider = {} }
  if part.count and communicator.size > 1 then
    local mine = values.from_lists({ part.count, next(part.unused) and 1 or 0 }, "f64", "cpu")
    whole.sums = comm.overhead_allreduce(communicator, PURPOSE, mine, "sum", true)
  end
  part.wider[communicator._plain] = whole
  return whole
end

---@param self ddprt.Contributions
---@param part ddprt.Contribution?
---@param communicator ddprt.Comm
---@return ddprt.Contribution
local function joined(self, part, communicator)
  local whole = start_joining(part or self.own, communicator)
  if not whole.sums then return whole end
  local sums = whole.sums:wait()
  local count, ranks_with_unused = unpack(sums:totable())
  sums:close()
  whole.sums, whole.count = nil, count / communicator.size
  local all_have_some = ranks_with_unused == communicator.size
  whole.unused = all_have_some and agreement.unused_on_all(communicator, self.names, whole.unused) or {}
  return whole
end

--- Lets the exchange travel while backward runs, where it is known who will join.
---@param communicator ddprt.Comm
function Contributions:start(communicator)
  start_joining(self.own, communicator)
end

--- Says that the ranks of a communicator work on a bucket's gradients together. All of them call it.
---@param index integer
---@param communicator ddprt.Comm
function Contributions:join(index, communicator)
  self.joined[index] = joined(self, self.joined[index], communicator)
  if self.groups[communicator._plain] then return end
  self.groups[#self.groups + 1], self.groups[communicator._plain] = communicator, communicator
end

---@param part ddprt.Contribution
---@param whole ddprt.Contribution
---@return number
local function weight_in(part, whole)
  local is_even = not part.count or math.abs(part.count - whole.count) <= 1e-12 * whole.count
  return is_even and 1 or part.count / whole.count
end

--- This rank's weight among those of a communicator, which all call it. They do not join.
---@param communicator ddprt.Comm
---@return number
function Contributions:own_weight(communicator)
  return weight_in(self.own, joined(self, nil, communicator))
end

--- Joins, and returns the factor that makes the ranks' plain mean of a bucket's gradients the mean over all terms.
---@param index integer
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
function Contributions:weight(index, communicator, is_whole)
  self:join(index, communicator)
  local part = self.averaged[index] or self.own
  local whole = joined(self, part, communicator)
  if is_whole then self.averaged[index] = whole end
  return weight_in(part, whole)
end

--- Whether all of a communicator's ranks have joined in this step, and so skip it together.
---@param communicator ddprt.Comm
---@return boolean
function Contributions:has_all(communicator)
  return communicator.size == 1 or self.groups[communicator._plain] ~= nil
end

--- Whether other ranks may have had a say in a bucket's gradients.
---@param index integer
---@return boolean
function Contributions:has_joined(index)
  return self.joined[index] ~= nil
end

--- The parameters that none of the ranks which have joined for this bucket used, those of other buckets too.
---@param index integer
---@return table<string, boolean>
function Contributions:unused(index)
  return (self.joined[index] or self.own).unused
end

---@param buckets ddprt.BucketTensors[]
---@return ddprt.Contributions
return function(buckets)
  local self = setmetatable({ names = {} }, Contributions)
  for _, tensors in ipairs(buckets) do
    table.move(tensors.names, 1, #tensors.names, #self.names + 1, self.names)
  end
  return self
end
