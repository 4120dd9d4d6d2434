--- The error feedback of a hook and of all the hooks inside it: each one's `state.residual`.
local check = require "ddprt.ffi.check"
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

--- Calls `action` with the residuals of a channel packed by `mask`. Between calls they have the bucket's size.
---@param channels table<string|integer, ddprt.Memory>
---@param channel string|integer
---@param mask ddprt.Tensor flat
---@param selected integer
---@param action fun()
function residuals.packed_during(channels, channel, mask, selected, action)
  local wholes, is_foreign = {}, {}
  for _, memory in ipairs(holders(channels[channel], {})) do
    local state = memory.state
    if state.residual:numel() == mask:numel() then
      wholes[state], state.residual = state.residual, state.residual:pack(mask)
    else
      is_foreign[state] = true -- of a buffer that a wrapper made
    end
  end
  action()
  for _, memory in ipairs(holders(channels[channel], {})) do
    local state, packed = memory.state, memory.state.residual
    if packed:numel() == selected and not is_foreign[state] then
      local whole = wholes[state] or tensor.empty(mask:numel(), packed:dtype(), packed:device()):fill(0)
      state.residual, wholes[state] = whole:unpack(mask, packed), nil
      packed:close()
    end
  end
  for state, whole in pairs(wholes) do
    -- The hook dropped the active scalars' residual, but the frozen ones' was not its to drop.
    state.residual = state.residual or whole:where(mask:eq(0), 0)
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
