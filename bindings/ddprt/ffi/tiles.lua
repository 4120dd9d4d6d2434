--- Cutting a tensor into tiles and joining parts into one, lists of dimensions, and the transforms along them.
local bit = require "bit"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local ffi = require "ffi"
local flat = require "ddprt.ffi.flat"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

---@alias ddprt.Dims integer|integer[]

---@class ddprt.Tensor
---@field dct fun(self: ddprt.Tensor, options: ddprt.Along?): ddprt.Tensor
---@field idct fun(self: ddprt.Tensor, options: ddprt.Along?): ddprt.Tensor
---@field hadamard fun(self: ddprt.Tensor, options: ddprt.Along?): ddprt.Tensor
local Tensor = tensor.methods

local tiles = {}

tiles.DIMS = {
  kind = check.kind("a dimension, or a list of them", function(dims)
    return check.integer.test(dims) or type(dims) == "table" and dims[1] ~= nil
  end),
}

--- Dimensions as C takes them: a bit for each.
---@param what string
---@param self ddprt.Tensor
---@param dims any
---@return integer
function tiles.c_dims(what, self, dims)
  if type(dims) ~= "table" then return 2 ^ tensor.c_dim(what, self, dims) end
  check.only_list(what, "dim", dims)
  local bits = 0
  for _, dim in ipairs(dims) do
    local own = 2 ^ tensor.c_dim(what, self, dim)
    if bit.band(bits, own) ~= 0 then blame.raise("%s: dim names dimension %d twice", what, dim) end
    bits = bits + own
  end
  return bits
end

--- The first of `dims`, as C counts it. They must be the tensor's last ones, in order.
---@param what string
---@param self ddprt.Tensor
---@param dims any
---@return integer
function tiles.first_of_last(what, self, dims)
  check.only_list(what, "dim", dims)
  local first = C.ddprt_tensor_ndim(self) - #dims
  for index, dim in ipairs(dims) do
    if tensor.c_dim(what, self, dim) ~= first + index - 1 then
      blame.raise("%s: a list of dimensions must be the last ones, in order, such as { -2, -1 }: see permute", what)
    end
  end
  return first
end

--- A view [down, across, rows, columns] of the matrix of the first dimension by the rest. A vector is one row. Each
--- side is cut by its largest divisor up to `rows` or `columns`.
---@param rows integer
---@param columns integer? by default `rows`
---@return ddprt.Tensor
function Tensor:tiles(rows, columns)
  check.value("tiles: the rows", rows, check.count)
  check.value("tiles: the columns", columns == nil and rows or columns, check.count)
  return tensor.make("tiles", C.ddprt_tensor_tiles, self, rows, columns or rows)
end

local ALONG = { dim = tiles.DIMS }

for name, transform in pairs(library.constants { "dct", "idct", "hadamard" }) do
  Tensor[name] = function(self, options)
    local dims = check.options(name, options, ALONG).dim
      or name ~= "hadamard" and C.ddprt_tensor_ndim(self) > 1 and { -2, -1 }
      or -1
    try(name, C.ddprt_tensor_transform(self, transform, tiles.c_dims(name, self, dims)))
    return self
  end
end

local REPEATING = { output_size = { kind = check.whole } }

--- A new vector with each element `times` over. It spreads what a reduction by block gave over the blocks again, and
--- `output_size` cuts the last block short.
---@param times integer
---@param options? { output_size: integer? }
---@return ddprt.Tensor
function Tensor:repeat_interleave(times, options)
  check.value("repeat_interleave: the count", times, check.count)
  local blocks = self:numel()
  local size = check.options("repeat_interleave", options, REPEATING).output_size or blocks * times
  if math.ceil(size / times) ~= blocks then
    local format = "repeat_interleave: output_size must end in the last of %d blocks of %d, but is %d"
    blame.raise(format, blocks, times, size)
  end
  times = math.min(times, size)
  local column = (C.ddprt_tensor_is_contiguous(self) and self or self:clone()):view(blocks, 1)
  return column:expand(blocks, times):clone():view(blocks * times):narrow(1, 0, size)
end

local HANDLES = ffi.typeof "const ddprt_tensor *[?]"
local JOINING = { dim = { kind = check.integer } }

--- A new tensor of the parts end to end: along `dim`, or without it a vector of all their elements.
---@param parts ddprt.Tensor[]
---@param options? { dim: integer? }
---@return ddprt.Tensor
function tiles.cat(parts, options)
  check.only_list("cat", "the parts", parts)
  local first = check.value("cat: the first part", parts[1], tensor.kind)
  local given = check.options("cat", options, JOINING).dim
  local handles = HANDLES(#parts)
  for index, part in ipairs(parts) do
    handles[index - 1] = check.value("cat: each part", part, tensor.kind)
  end
  local joined = tensor.make("cat", C.ddprt_tensor_cat, handles, #parts, tensor.c_dim("cat", first, given))
  C.ddprt_tensor_ndim(parts[1]) -- the array keeps no part alive, so the list must last until here
  return joined
end

--- The inverse of `cat`: views of a contiguous tensor's consecutive parts, which must cover it, in these shapes.
---@param shapes ddprt.Shape[]
---@return ddprt.Tensor[]
function Tensor:split(shapes)
  check.only_list("split", "the shapes", shapes)
  local parts, count = flat.split(self, shapes), 0
  for _, part in ipairs(parts) do
    count = count + part:numel()
  end
  if count ~= self:numel() then blame.raise("split: the shapes hold %d elements, not %d", count, self:numel()) end
  return parts
end

return tiles
