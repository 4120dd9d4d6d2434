--- A parameter that no rank used in a step has no gradient, so it does not move.
local agreement = require "ddprt.sync.agreement"
local comm = require "ddprt.ffi.comm"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local residuals = require "ddprt.sync.residuals"
local values = require "ddprt.ffi.values"

local unused = {}

--- Those of a bucket's parameters that are in the set, and to which no policy has given a gradient; nil if the set has
--- none of the bucket's.
---@param tensors ddprt.BucketTensors
---@param set table<string, boolean>
---@param is_untouched boolean? whether the buffer is known to be as backward left it
---@return table<string, boolean>?
function unused.among(tensors, set, is_untouched)
  if not next(set) then return nil end
  local found
  for position, name in ipairs(tensors.names) do
    if set[name] then
      found = found or {}
      found[name] = is_untouched or tensors.gradients[position]:norm(0) == 0 or nil
    end
  end
  return found
end

--- For a host that learns of them during backward: keeps those that are unused on every rank that worked on their
--- bucket. Its barrier also ends the step's collectives, so no rank goes back to its script while another waits in one.
---@param context ddprt.Context
function unused.agree_late(context)
  local contributions, late, mine = context.contributions, assert(context.late_unused), {}
  for index, tensors in ipairs(context.tensors) do
    if not context.is_averaged[index] then context.unused[index] = unused.among(tensors, late) end
    for name in pairs(contributions:has_joined(index) and context.unused[index] or {}) do
      mine[name] = true
    end
  end
  for _, group in ipairs(contributions.groups) do
    if group.size > 1 and comm.on_any_rank(group, "the end of backward", next(mine) ~= nil) then
      mine = agreement.unused_on_all(group, contributions.names, mine)
    end
  end
  for index, names in pairs(context.unused) do
    for name in pairs(contributions:has_joined(index) and names or {}) do
      names[name] = mine[name]
    end
    if not next(names) then context.unused[index] = nil end
  end
end

--- Adds what was deferred to the gradients. What error feedback has sent for an unused parameter is deferred again,
--- until that is used, so that nothing is lost.
---@param tensors ddprt.BucketTensors
---@param node ddprt.StateNode the policy's
---@param names table<string, boolean>?
function unused.add_deferred(tensors, node, names)
  local deferred = node.deferred
  node.deferred = nil
  if not names then return deferred and tensors.buffer:add(deferred) end
  local has_feedback, offset = residuals.are_kept(node), 0
  for position, name in ipairs(tensors.names) do
    if names[name] and not has_feedback then tensors.gradients[position]:fill(0) end
  end
  if deferred then tensors.buffer:add(deferred) end
  for position, name in ipairs(tensors.names) do
    local gradient = tensors.gradients[position]
    if names[name] and (has_feedback or deferred) and gradient:norm(0) > 0 then
      node.deferred = node.deferred or deferred and deferred:fill(0) or values.zeros_like(tensors.buffer)
      node.deferred:narrow(1, offset, gradient:numel()):copy(gradient):close()
      gradient:fill(0)
    end
    offset = offset + gradient:numel()
  end
end

--- Copies of the parameters' weights by position, since a user's optimizer may update the whole bucket.
---@param tensors ddprt.BucketTensors
---@param names table<string, boolean>
---@return table<integer, ddprt.Tensor>
function unused.save_weights(tensors, names)
  local saved = {}
  for position, name in ipairs(tensors.names) do
    saved[position] = names[name] and tensors.parameters[position]:clone() or nil
  end
  return saved
end

---@param tensors ddprt.BucketTensors
---@param saved table<integer, ddprt.Tensor>
---@param names table<string, boolean> that still count as unused
function unused.restore_weights(tensors, saved, names)
  for position, weights in pairs(saved) do
    if names[tensors.names[position]] then tensors.parameters[position]:copy(weights) end
    weights:close()
  end
end

return unused
