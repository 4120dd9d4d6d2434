--- Where the values of a buffer that a mask packed come from, so that a wrapper can cut it by parameter.
local comm = require "ddprt.ffi.comm"

---@class ddprt.Selection
---@field mask ddprt.Tensor flat, over the parameters end to end
---@field names string[]
---@field wholes ddprt.Tensor[] each parameter's gradient, for its size

local selections = {}

--- What a hook sees of a packed buffer.
---@param buffer ddprt.Tensor flat
---@param selection ddprt.Selection?
---@return ddprt.Contents
function selections.packed(buffer, selection)
  return { names = { "packed" }, buffer = buffer, gradients = { buffer }, selection = selection }
end

--- Whether `names` is just the packed vector's own name.
---@param selection ddprt.Selection
---@param names string[]
---@return boolean
function selections.is_whole(selection, names)
  for _, name in ipairs(selection.names) do
    if name == "packed" then return false end
  end
  return #names == 1 and names[1] == "packed"
end

--- The same buffer as a vector for each parameter, and the selection of the named ones. Its mask is a new tensor.
---@param contents ddprt.Contents that has a selection
---@param names string[]
---@return ddprt.Contents
---@return ddprt.Selection
function selections.split(contents, names)
  local whole = assert(contents.selection)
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
  return { names = whole.names, buffer = contents.buffer, gradients = comm.split_flat(contents.buffer, shapes) }, part
end

return selections
