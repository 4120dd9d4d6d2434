--- Picking a tensor's elements by mask, position or size. Positions count from 0.
local changes = require "ddprt.ffi.changes"
local check = require "ddprt.base.check"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"
local tiles = require "ddprt.ffi.tiles"

local C, try = library.C, library.try

---@alias ddprt.Scatter fun(self: ddprt.Tensor, at: ddprt.Tensor, values: ddprt.Operand, ...: ddprt.Along): ddprt.Tensor

---@class ddprt.Tensor
---@field scatter ddprt.Scatter
---@field scatter_add ddprt.Scatter
local Tensor = tensor.methods

local OPERAND = check.either(tensor.kind, check.number)
local second_slot = library.new "ddprt_tensor *[1]"

---@alias ddprt.Along { dim: ddprt.Dims? }
local ALONG = { dim = tiles.DIMS }

--- A new vector of the elements where `mask` is true.
---@param mask ddprt.Tensor
---@return ddprt.Tensor
function Tensor:pack(mask)
  check.value("pack: the mask", mask, tensor.kind)
  return tensor.make("pack", C.ddprt_tensor_pack, self, mask, changes.count_once(mask))
end

--- Puts `packed` back where `mask` is true, and leaves the other elements.
---@param mask ddprt.Tensor
---@param packed ddprt.Tensor
---@return ddprt.Tensor
function Tensor:unpack(mask, packed)
  check.value("unpack: the mask", mask, tensor.kind)
  check.value("unpack: the packed values", packed, tensor.kind)
  try("unpack", C.ddprt_tensor_unpack(self, mask, packed))
  return self
end

---@param self ddprt.Tensor
---@param operand ddprt.Operand
---@return ddprt.Tensor
local function as_tensor(self, operand)
  if type(operand) ~= "number" then return operand end
  return tensor.empty({}, tensor.is_float(self) and "f32" or self:dtype(), self:device()):fill(operand)
end

local NONZERO = { above = { kind = OPERAND } }

--- A new vector of the positions of the elements that are not zero; with `above`, of those whose magnitude is over it.
---@param options? { above: ddprt.Operand? }
---@return ddprt.Tensor
function Tensor:nonzero(options)
  local above, mask = check.options("nonzero", options, NONZERO).above, self
  if above then
    if type(above) == "number" then above = tensor.empty({}, "f32", self:device()):fill(above) end
    mask = tensor.make("nonzero", C.ddprt_tensor_mask_above, self, above)
  elseif self:dtype() ~= "u8" then
    mask = self:ne(0)
  end
  local positions = tensor.make("nonzero", C.ddprt_tensor_nonzero, mask, mask:norm(0))
  if not rawequal(mask, self) then mask:close() end
  return positions
end

--- Returns the C function for `dim`, which may be a list, and `dim` as that takes it.
---@param what string
---@param self ddprt.Tensor
---@param dim ddprt.Dims?
---@param plain function
---@param in_tiles function
---@return function
---@return integer
local function along(what, self, dim, plain, in_tiles)
  if type(dim) == "table" then return in_tiles, tiles.first_of_last(what, self, dim) end
  return plain, tensor.c_dim(what, self, dim)
end

--- A new tensor of the elements at `positions`. Along `dim`, a vector of positions picks whole slices, and a tensor
--- with this one's other sizes picks in each slice.
---@param positions ddprt.Tensor
---@param options ddprt.Along?
---@return ddprt.Tensor
function Tensor:gather(positions, options)
  check.value("gather: the positions", positions, tensor.kind)
  local dim = check.options("gather", options, ALONG).dim
  local gather, c_dim = along("gather", self, dim, C.ddprt_tensor_gather, C.ddprt_tensor_gather_tiles)
  return tensor.make("gather", gather, self, positions, c_dim)
end

for name, adds in pairs { scatter = false, scatter_add = true } do
  local the_positions, the_values = name .. ": the positions", name .. ": the values"
  Tensor[name] = function(self, positions, values, options)
    check.value(the_positions, positions, tensor.kind)
    values = as_tensor(self, check.value(the_values, values, OPERAND))
    local dim = check.options(name, options, ALONG).dim
    local scatter, c_dim = along(name, self, dim, C.ddprt_tensor_scatter, C.ddprt_tensor_scatter_tiles)
    try(name, scatter(self, positions, values, c_dim, adds))
    return self
  end
end

--- A view with dimension `dim` moved to the end.
---@param t ddprt.Tensor
---@param dim integer
---@return ddprt.Tensor
local function with_dim_last(t, dim)
  local order = {}
  for other = 1, #t:shape() do
    order[other] = other
  end
  if dim < #order then table.insert(order, table.remove(order, dim)) end
  return t:permute(order)
end

--- Each element that `positions` pick becomes the mean of the values for it. Its old value does not count.
---@param positions ddprt.Tensor
---@param values ddprt.Operand
---@param options ddprt.Along?
---@return ddprt.Tensor
function Tensor:scatter_mean(positions, values, options)
  check.value("scatter_mean: the positions", positions, tensor.kind)
  values = as_tensor(self, check.value("scatter_mean: the values", values, OPERAND))
  local dim, target, first = check.options("scatter_mean", options, ALONG).dim, self, C.DDPRT_FLAT
  if type(dim) == "table" then
    first = tiles.first_of_last("scatter_mean", self, dim)
  elseif dim then
    dim, first = tensor.c_dim("scatter_mean", self, dim) + 1, #self:shape() - 1
    local picked = self:shape()
    picked[dim] = positions:shape()[dim] or positions:numel()
    if #values:shape() == 1 and values:numel() == tensor.count_of(picked) then values = values:clone():view(picked) end
    target, positions, values = with_dim_last(self, dim), with_dim_last(positions, dim), with_dim_last(values, dim)
  end
  try("scatter_mean", C.ddprt_tensor_scatter_mean(target, positions, values, first))
  if not rawequal(target, self) then target:close() end
  return self
end

local TOPK = { dim = ALONG.dim, magnitude = { kind = check.boolean, default = false } }

--- The k largest, of all elements or along `dim`, in order of position. The lower position wins a tie.
---@param k integer
---@param options? { dim: ddprt.Dims?, magnitude: boolean? }
---@return ddprt.Tensor values
---@return ddprt.Tensor positions i32
function Tensor:topk(k, options)
  check.value("topk: k", k, check.whole)
  local chosen = check.options("topk", options, TOPK)
  local take, dim = along("topk", self, chosen.dim, C.ddprt_tensor_topk, C.ddprt_tensor_topk_tiles)
  local values = tensor.make("topk", take, second_slot, self, k, dim, chosen.magnitude)
  return values, tensor.adopt(second_slot[0])
end
