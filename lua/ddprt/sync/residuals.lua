--- The error feedback of a hook and of all the hooks inside it: each one's `state.residual`.
local check = require "ddprt.base.check"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local residuals = {}

--- The nodes that hold a residual, in the same order on every rank.
---@param node ddprt.StateNode?
---@param found ddprt.StateNode[]
---@return ddprt.StateNode[] found
local function holders(node, found)
  if not node then return found end
  if tensor.is(node.state.residual) then table.insert(found, node) end
  for _, key in ipairs(check.sorted_keys(node.inner)) do
    holders(node.inner[key], found)
  end
  return found
end

--- Whether any hook under a policy's node has error feedback.
---@param node ddprt.StateNode
---@return boolean
function residuals.are_kept(node)
  return #holders(node, {}) > (tensor.is(node.state.residual) and 1 or 0)
end

--- Calls `action` with a hook's residual packed by `mask`. Between calls it has the mask's size.
---@param state table
---@param mask ddprt.Tensor flat
---@param selected integer
---@param action fun()
function residuals.packed_during(state, mask, selected, action)
  local whole = tensor.is(state.residual) and state.residual or nil
  -- A residual of another size belongs to a buffer that the hook made itself, so the mask does not apply to it.
  if selected == mask:numel() or (whole and whole:numel() ~= mask:numel()) then return action() end
  if whole then state.residual = whole:pack(mask) end
  action()
  local packed = state.residual
  if tensor.is(packed) and packed:numel() == selected then
    state.residual = (whole or tensor.empty(mask:numel(), packed:dtype(), packed:device()):fill(0)):unpack(mask, packed)
    packed:close()
  elseif whole and not packed then
    -- The hook dropped the active scalars' residual, but the frozen ones' was not its to drop.
    state.residual = whole:where(mask:eq(0), 0)
  end
end

--- Adds a residual of some whole parameters to their positions in `sum`. Returns whether that is what it was.
---@param sum ddprt.Tensor
---@param tensors ddprt.BucketTensors
---@param names string[]
---@param residual ddprt.Tensor flat
---@return boolean
local function add_by_name(sum, tensors, names, residual)
  local offset, views, count = 0, {}, 0
  for index, name in ipairs(tensors.names) do
    views[name] = sum:narrow(1, offset, tensors.gradients[index]:numel())
    offset = offset + views[name]:numel()
  end
  for _, name in ipairs(names) do
    count = count + (views[name] and views[name]:numel() or math.huge)
  end
  if count ~= residual:numel() then return false end
  offset = 0
  for _, name in ipairs(names) do
    views[name]:add(residual:narrow(1, offset, views[name]:numel()))
    offset = offset + views[name]:numel()
  end
  return true
end

--- Zeroes a channel's residuals, and returns their sum in the bucket's layout; nil if there are none.
---@param channel ddprt.StateNode?
---@param tensors ddprt.BucketTensors
---@return ddprt.Tensor?
function residuals.take(channel, tensors)
  local sum
  for _, node in ipairs(holders(channel, {})) do
    local residual = node.state.residual:view(-1)
    sum = sum or values.zeros_like(tensors.buffer)
    if add_by_name(sum, tensors, node.names or {}, residual) then
      residual:fill(0)
    elseif residual:numel() == sum:numel() then
      sum:add(residual)
      residual:fill(0)
    end
  end
  return sum
end

return residuals
