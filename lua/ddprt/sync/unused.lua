--- A parameter that no rank used in a step has no gradient, so it does not move.
local common_to_all = require("ddprt.sync.contributions").common_to_all
local residuals = require "ddprt.sync.residuals"
local values = require "ddprt.ffi.values"

local unused = {}

--- Those of a bucket's parameters that are in the set, and to which no policy has given a gradient; nil if the set has
--- none of the bucket's.
---@param contents ddprt.Contents
---@param set table<string, boolean>
---@param is_untouched boolean? whether the buffer is known to be as backward left it
---@return table<string, boolean>?
function unused.among(contents, set, is_untouched)
  if not next(set) then return nil end
  local found
  for place, name in ipairs(contents.names) do
    if set[name] then
      found = found or {}
      found[name] = is_untouched or contents.gradients[place]:norm(0) == 0 or nil
    end
  end
  return found
end

--- Those of a bucket's parameters that are in the set on every rank of a communicator; nil if there are none.
---@param contents ddprt.Contents
---@param set table<string, boolean>
---@param communicator ddprt.Comm
---@return table<string, boolean>?
function unused.on_all(contents, set, communicator)
  local common = communicator.size > 1 and common_to_all(communicator, contents.names, set) or set
  return next(common) and common or nil
end

--- `among`, on all ranks of a communicator, which all have this set. It comes before a hook, which may leave its own
--- error where the gradient was zero.
---@param contents ddprt.Contents
---@param set table<string, boolean>
---@param communicator ddprt.Comm
---@param is_untouched boolean
---@return table<string, boolean>?
function unused.before_hook(contents, set, communicator, is_untouched)
  local found = unused.among(contents, set, is_untouched)
  if not found or is_untouched then return found end
  return unused.on_all(contents, found, communicator)
end

--- Adds what was deferred to the gradients. What error feedback has sent for an unused parameter is deferred again,
--- until that is used, so that nothing is lost.
---@param contents ddprt.Contents
---@param memory ddprt.Memory the policy's
---@param names table<string, boolean>?
function unused.settle_gradients(contents, memory, names)
  local deferred = memory.deferred
  memory.deferred = nil
  if not names then return deferred and contents.buffer:add(deferred) end
  local has_feedback, offset = residuals.are_kept(memory), 0
  for place, name in ipairs(contents.names) do
    if names[name] and not has_feedback then contents.gradients[place]:fill(0) end
  end
  if deferred then contents.buffer:add(deferred) end
  for place, name in ipairs(contents.names) do
    local gradient = contents.gradients[place]
    if names[name] and (has_feedback or deferred) and gradient:norm(0) > 0 then
      memory.deferred = memory.deferred or deferred and deferred:fill(0) or values.zeros_like(contents.buffer)
      memory.deferred:narrow(1, offset, gradient:numel()):copy(gradient):close()
      gradient:fill(0)
    end
    offset = offset + gradient:numel()
  end
end

--- Copies of the parameters' weights by place, since a user's optimizer may update the whole bucket.
---@param contents ddprt.Contents
---@param names table<string, boolean>
---@return table<integer, ddprt.Tensor>
function unused.save_weights(contents, names)
  local saved = {}
  for place, name in ipairs(contents.names) do
    saved[place] = names[name] and contents.parameters[place]:clone() or nil
  end
  return saved
end

---@param contents ddprt.Contents
---@param saved table<integer, ddprt.Tensor>
---@param names table<string, boolean> that still count as unused
function unused.restore_weights(contents, saved, names)
  for place, weights in pairs(saved) do
    if names[contents.names[place]] then contents.parameters[place]:copy(weights) end
    weights:close()
  end
end

return unused
