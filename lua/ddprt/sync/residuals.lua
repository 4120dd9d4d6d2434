--- The error feedback of a hook and of all the hooks inside it: each one's `state.residual`.
local check = require "ddprt.base.check"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local residuals = {}

--- The memories that hold a residual, in the same order on every rank.
---@param memory ddprt.Memory?
---@param found ddprt.Memory[]
---@return ddprt.Memory[] found
local function holders(memory, found)
  if not memory then return found end
  if tensor.is(memory.state.residual) then table.insert(found, memory) end
  for _, key in ipairs(check.sorted_keys(memory.inner)) do
    holders(memory.inner[key], found)
  end
  return found
end

--- Whether any hook under a policy's memory has error feedback.
---@param memory ddprt.Memory
---@return boolean
function residuals.are_kept(memory)
  return #holders(memory, {}) > (tensor.is(memory.state.residual) and 1 or 0)
end

--- Calls `action` with a hook's residual packed by `mask`. Between calls it has the mask's size.
---@param state table
---@param mask ddprt.Tensor flat
---@param selected integer
---@param action fun()
function residuals.packed_during(state, mask, selected, action)
  local whole = tensor.is(state.residual) and state.residual or nil
  -- One of another size is of a buffer that the hook made.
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

--- Adds a residual of some whole parameters to their places in `sum`. Returns whether that is what it was.
---@param sum ddprt.Tensor
---@param contents ddprt.Contents
---@param names string[]
---@param residual ddprt.Tensor flat
---@return boolean
local function add_by_name(sum, contents, names, residual)
  local offset, places, count = 0, {}, 0
  for index, name in ipairs(contents.names) do
    places[name] = sum:narrow(1, offset, contents.gradients[index]:numel())
    offset = offset + places[name]:numel()
  end
  for _, name in ipairs(names) do
    count = count + (places[name] and places[name]:numel() or math.huge)
  end
  if count ~= residual:numel() then return false end
  offset = 0
  for _, name in ipairs(names) do
    places[name]:add(residual:narrow(1, offset, places[name]:numel()))
    offset = offset + places[name]:numel()
  end
  return true
end

--- Zeroes a channel's residuals, and returns their sum in the bucket's layout; nil if there are none.
---@param channel ddprt.Memory?
---@param contents ddprt.Contents
---@return ddprt.Tensor?
function residuals.take(channel, contents)
  local sum
  for _, memory in ipairs(holders(channel, {})) do
    local residual = memory.state.residual:view(-1)
    sum = sum or values.zeros_like(contents.buffer)
    if add_by_name(sum, contents, memory.names or {}, residual) then
      residual:fill(0)
    elseif residual:numel() == sum:numel() then
      sum:add(residual)
      residual:fill(0)
    end
  end
  return sum
end

return residuals
