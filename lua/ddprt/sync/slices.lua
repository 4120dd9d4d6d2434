--- Parts of a bucket, for wrappers and policies: by parameter name, or packed by a mask.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local pairs = require "ddprt.base.pairs"

--- Where the values of a packed buffer come from, so that a wrapper can cut it by parameter.
---@class ddprt.Selection
---@field mask ddprt.Tensor flat, over the parameters end to end
---@field names string[]
---@field wholes ddprt.Tensor[] each parameter's gradient, for its size

local slices = {}

--- The same parameters over another buffer.
---@param tensors ddprt.BucketTensors
---@param buffer ddprt.Tensor of as many elements as the gradients
---@return ddprt.BucketTensors
function slices.with_buffer(tensors, buffer)
  local shapes = {}
  for index, gradient in ipairs(tensors.gradients) do
    shapes[index] = gradient:shape()
  end
  local flat = buffer:view(-1)
  return {
    names = tensors.names,
    parameters = tensors.parameters,
    weights = tensors.weights,
    selection = tensors.selection,
    buffer = flat,
    gradients = comm.split_flat(flat, shapes),
  }
end

--- The named parameters. The part has a buffer, which is a view, if they lie side by side in that order.
---@param tensors ddprt.BucketTensors
---@param names string[]
---@return ddprt.BucketTensors part
---@return integer count
---@return integer[] offsets where each lies in the whole buffer
function slices.by_name(tensors, names)
  local positions, starts, start = {}, {}, 0
  for index, name in ipairs(tensors.names) do
    positions[name], starts[index], start = index, start, start + tensors.gradients[index]:numel()
  end
  local part = { names = table.move(names, 1, #names, 1, {}), gradients = {}, parameters = tensors.parameters and {} }
  local offsets, count, is_adjacent = {}, 0, true
  for index, name in ipairs(names) do
    local position = positions[name]
    if not position then blame.raise("call: %s is not in this bucket, or is listed twice", check.show(name)) end
    positions[name], part.gradients[index], offsets[index] = nil, tensors.gradients[position], starts[position]
    if part.parameters then part.parameters[index] = tensors.parameters[position] end
    is_adjacent = is_adjacent and offsets[index] == offsets[1] + count
    count = count + part.gradients[index]:numel()
  end
  if is_adjacent then part.buffer = tensors.buffer:narrow(1, offsets[1] or 0, count) end
  return part, count, offsets
end

--- What a hook sees of a packed buffer.
---@param buffer ddprt.Tensor flat
---@param selection ddprt.Selection?
---@return ddprt.BucketTensors
function slices.packed(buffer, selection)
  return { names = { "packed" }, buffer = buffer, gradients = { buffer }, selection = selection }
end

--- Whether `names` is just the packed vector's own name.
---@param selection ddprt.Selection
---@param names string[]
---@return boolean
function slices.is_whole(selection, names)
  for _, name in ipairs(selection.names) do
    if name == "packed" then return false end
  end
  return #names == 1 and names[1] == "packed"
end

--- The same buffer as a vector for each parameter, and the selection of the named ones. Its mask is a new tensor.
---@param tensors ddprt.BucketTensors that has a selection
---@param names string[]
---@return ddprt.BucketTensors
---@return ddprt.Selection
function slices.split(tensors, names)
  local whole = assert(tensors.selection)
  local shapes, masks, wholes, offset = {}, {}, {}, 0
  for index, name in ipairs(whole.names) do
    wholes[name] = whole.wholes[index]
    masks[name] = whole.mask:narrow(1, offset, wholes[name]:numel())
    shapes[index], offset = { masks[name]:norm(0) }, offset + wholes[name]:numel()
  end
  local part, pieces = { names = {}, wholes = {} }, {}
  for index, name in ipairs(names) do
    if not masks[name] then break end -- the caller refuses it
    part.names[index], part.wholes[index], pieces[index] = name, wholes[name], masks[name]
  end
  part.mask = comm.join_flat(pieces, "u8", whole.mask:device())
  for _, mask in pairs(masks) do
    mask:close()
  end
  return { names = whole.names, buffer = tensors.buffer, gradients = comm.split_flat(tensors.buffer, shapes) }, part
end

return slices
