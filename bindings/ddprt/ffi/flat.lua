--- Several tensors as one flat one, which is what a collective moves.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C = library.C

local flat = {}

---@param t ddprt.Tensor
---@return ddprt.Tensor
function flat.contiguous(t)
  return C.ddprt_tensor_is_contiguous(t) and t or t:clone()
end

---@param shapes integer[][]
---@return any counts for C
---@return integer total
function flat.counts_of(shapes)
  local counts, total = library.new("size_t[?]", #shapes), 0
  for index, shape in ipairs(shapes) do
    local count = tensor.count_of(shape)
    counts[index - 1], total = count, total + count
  end
  return counts, total
end

--- Views of a flat tensor's consecutive parts.
---@param whole ddprt.Tensor
---@param shapes ddprt.Shape[]
---@return ddprt.Tensor[]
function flat.split(whole, shapes)
  local parts, offset = {}, 0
  for index, shape in ipairs(shapes) do
    parts[index] = tensor.make("split", C.ddprt_tensor_view_part, whole, offset, tensor.c_shape("split", shape))
    offset = offset + (type(shape) == "table" and tensor.count_of(shape) or shape)
  end
  return parts
end

--- A new flat tensor of all the parts' elements.
---@param parts ddprt.Tensor[]
---@param dtype string
---@param on string
---@return ddprt.Tensor whole
---@return integer[][] shapes
function flat.join(parts, dtype, on)
  local shapes = {}
  for index, part in ipairs(parts) do
    shapes[index] = part:shape()
  end
  local whole = tensor.empty(select(2, flat.counts_of(shapes)), dtype, on)
  for index, view in ipairs(flat.split(whole, shapes)) do
    view:copy(parts[index]):close()
  end
  return whole, shapes
end

return flat
