--- Tensors of which each rank holds some blocks.
local blame = require "ddprt.base.blame"
local blocks = require "ddprt.sharded.blocks"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local sharded = {}

---@class ddprt.Shard: ddprt.Box
---@field tensor ddprt.Tensor

---@class ddprt.ShardedOptions: ddprt.TensorOptions
---@field dim integer?
---@field shards ddprt.Block[]?
---@field comm ddprt.Comm?

---@class ddprt.Layout
---@field shape integer[]
---@field dtype ddprt.Dtype
---@field device "cpu"|"cuda"
---@field comm ddprt.Comm
---@field dim integer? if it is split evenly
---@field blocks ddprt.Block[] every rank's

---@class ddprt.Sharded
---@field _layout ddprt.Layout
---@field _tensors table<integer, ddprt.Tensor> this rank's, by their blocks' indexes
local Sharded = {}
Sharded.__index = check.strict("a sharded tensor", Sharded)

local OPTIONS = {
  dim = { kind = check.integer },
  shards = { kind = check.table },
  comm = { kind = comm.kind },
  dtype = tensor.options.dtype,
  device = tensor.options.device,
}
local BLOCK = { rank = { kind = check.whole }, offsets = { kind = check.table }, sizes = { kind = check.table } }

---@param value any
---@return boolean
function sharded.is(value)
  return getmetatable(value) == Sharded
end

---@param owner string
---@param name string
---@param given any
---@param ndim integer
---@return integer[]
local function coordinates(owner, name, given, ndim)
  local what = owner .. ": " .. name
  if not given or #given ~= ndim then blame.raise("%s must be a list of %d, one for each dimension", what, ndim) end
  check.only_list(owner, name, given)
  local list = {}
  for dim = 1, ndim do
    list[dim] = check.value(what .. ": each", given[dim], check.whole)
  end
  return list
end

---@param what string
---@param shape integer[]
---@param listed table
---@param ranks integer
---@return ddprt.Block[]
local function read_blocks(what, shape, listed, ranks)
  check.only_list(what, "shards", listed)
  local list, rank_kind = {}, check.whole_between(0, ranks - 1)
  for index = 1, #listed do
    local name = ("%s: shard %d"):format(what, index)
    local given = check.options(name, listed[index], BLOCK)
    list[index] = {
      rank = check.value(name .. ": rank", given.rank, rank_kind),
      offsets = coordinates(name, "offsets", given.offsets, #shape),
      sizes = coordinates(name, "sizes", given.sizes, #shape),
    }
  end
  local problem = blocks.tiling_problem(shape, list)
  if problem then blame.raise("%s: %s", what, problem) end
  return list
end

---@param what string
---@param shape integer[]
---@param options any
---@param like table the dtype, device and comm that the options may leave out
---@return ddprt.Layout
local function layout_of(what, shape, options, like)
  local chosen = check.options(what, options, OPTIONS)
  local layout = { shape = shape, comm = chosen.comm or like.comm or comm.world() }
  layout.dtype, layout.device = chosen.dtype or like.dtype, chosen.device or like.device
  if chosen.shards then
    if chosen.dim then blame.raise("%s: give dim or shards, not both", what) end
    layout.blocks = read_blocks(what, shape, chosen.shards, layout.comm.size)
    return layout
  end
  local dim = chosen.dim or 1
  if dim == 0 or math.abs(dim) > #shape then
    blame.raise("%s: the shape %s has no dimension %d; dimensions count from 1", what, tensor.show_shape(shape), dim)
  end
  layout.dim = dim > 0 and dim or #shape + 1 + dim
  layout.blocks = blocks.even(shape, layout.dim, layout.comm.size)
  return layout
end

--- A sharded tensor of undefined contents.
---@param layout ddprt.Layout whose blocks tile its shape
---@return ddprt.Sharded
function sharded.empty(layout)
  local tensors = {}
  for index, block in ipairs(layout.blocks) do
    if block.rank == layout.comm.rank then
      tensors[index] = tensor.empty(block.sizes, layout.dtype, layout.device, "sharded")
    end
  end
  return setmetatable({ _layout = layout, _tensors = tensors }, Sharded)
end

--- A sharded tensor of zeros. It does not communicate, but every rank must give the same arguments.
---@param shape ddprt.Shape
---@param options ddprt.ShardedOptions?
---@return ddprt.Sharded
function sharded.new(shape, options)
  tensor.c_shape("sharded", shape)
  local sizes = type(shape) == "table" and { unpack(shape) } or { shape }
  local self = sharded.empty(layout_of("sharded", sizes, options, { dtype = "f32", device = device.default }))
  for _, t in pairs(self._tensors) do
    t:fill(0)
  end
  return self
end

--- This rank's shards, in the order that they were listed. An even split gives each rank one, which may be empty.
---@return ddprt.Shard[]
function Sharded:shards()
  local shards = {}
  for index, block in ipairs(self._layout.blocks) do
    local t = self._tensors[index]
    if t then shards[#shards + 1] = { tensor = t, offsets = { unpack(block.offsets) }, sizes = t:shape() } end
  end
  return shards
end

--- The sizes of the whole tensor, as a new list.
---@return integer[]
function Sharded:shape()
  return { unpack(self._layout.shape) }
end

---@return ddprt.Dtype
function Sharded:dtype()
  return self._layout.dtype
end

---@return "cpu"|"cuda"
function Sharded:device()
  return self._layout.device
end

--- Fills the views from the flat tensor that `rank` sent.
---@param what string
---@param views ddprt.Tensor[]
---@param flat ddprt.Tensor
---@param rank integer
local function spread(what, views, flat, rank)
  local shapes, count = {}, 0
  for index, view in ipairs(views) do
    shapes[index], count = view:shape(), count + view:numel()
  end
  local format = "%s: rank %d sent %d elements, not %d: the ranks list different shards"
  if count ~= flat:numel() then blame.raise(format, what, rank, flat:numel(), count) end
  for index, part in ipairs(comm.split_flat(flat, shapes)) do
    views[index]:copy(part)
  end
  flat:close()
end

---@param count integer
---@return table[]
local function empty_lists(count)
  local lists = {}
  for index = 1, count do
    lists[index] = {}
  end
  return lists
end

--- A new tensor of the whole, on every rank. All ranks of its communicator call it.
---@return ddprt.Tensor
function Sharded:gather()
  local layout = self._layout
  local whole = tensor.empty(layout.shape, layout.dtype, layout.device, "gather")
  local origin, mine, views = blocks.whole(layout.shape).offsets, {}, empty_lists(layout.comm.size)
  for index, block in ipairs(layout.blocks) do
    mine[#mine + 1] = self._tensors[index]
    table.insert(views[block.rank + 1], blocks.view(whole, origin, block))
  end
  local mine_flat = comm.join_flat(mine, layout.dtype, layout.device)
  for index, flat in ipairs(layout.comm:allgather(mine_flat, { exact = true })) do
    spread("gather", views[index], flat, index - 1)
  end
  return whole
end

--- A new sharded tensor of the same values, laid out as the options of `ddprt.sharded` say. All ranks of its
--- communicator call it. Only a change of communicator gathers the whole.
---@param options ddprt.ShardedOptions?
---@return ddprt.Sharded
function Sharded:reshard(options)
  local old = self._layout
  local new = layout_of("reshard", old.shape, options, old)
  local result = sharded.empty(new)
  if new.comm._plain ~= old.comm._plain then
    local whole, origin = self:gather(), blocks.whole(old.shape).offsets
    for index, t in pairs(result._tensors) do
      t:copy(blocks.view(whole, origin, new.blocks[index]))
    end
    return result
  end
  local find, sent, received = blocks.finder(old.blocks), empty_lists(old.comm.size), empty_lists(old.comm.size)
  for to, wanted in ipairs(new.blocks) do
    find(wanted, function(from, shared)
      local held, source, target = old.blocks[from], self._tensors[from], result._tensors[to]
      if source then table.insert(sent[wanted.rank + 1], blocks.view(source, held.offsets, shared)) end
      if target then table.insert(received[held.rank + 1], blocks.view(target, wanted.offsets, shared)) end
    end)
  end
  for index, views in ipairs(sent) do
    sent[index] = comm.join_flat(views, old.dtype, old.device)
  end
  for index, flat in ipairs(old.comm:alltoall(sent, { exact = true })) do
    spread("reshard", received[index], flat, index - 1)
  end
  return result
end
jit.off(Sharded.reshard, true) -- compiled code would keep its closure alive, and the tensors that it holds

---@return string
function Sharded:__tostring()
  local layout = self._layout
  local shape = tensor.show_shape(layout.shape)
  return ("sharded tensor %s %s on %s, in %d shards"):format(layout.dtype, shape, layout.device, #layout.blocks)
end

return sharded
