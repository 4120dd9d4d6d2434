--- The geometry of sharded tensors: boxes of elements, and whether they tile a shape.
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local blocks = {}

---@class ddprt.Box
---@field offsets integer[] from 0
---@field sizes integer[]

---@class ddprt.Block: ddprt.Box
---@field rank integer

--- The box of all of a shape.
---@param shape integer[]
---@return ddprt.Box
function blocks.whole(shape)
  local offsets = {}
  for dim = 1, #shape do
    offsets[dim] = 0
  end
  return { offsets = offsets, sizes = { unpack(shape) } }
end

--- One block for each rank, along `dim`. The first ranks get any extra entries, as in reduce_scatter.
---@param shape integer[]
---@param dim integer
---@param ranks integer
---@return ddprt.Block[]
function blocks.even(shape, dim, ranks)
  local list, least, extra = {}, math.floor(shape[dim] / ranks), shape[dim] % ranks
  for rank = 0, ranks - 1 do
    local block = blocks.whole(shape) --[[@as ddprt.Block]]
    block.rank = rank
    block.offsets[dim], block.sizes[dim] = rank * least + math.min(rank, extra), least + (rank < extra and 1 or 0)
    list[rank + 1] = block
  end
  return list
end

--- The elements that two boxes share; nil if there are none.
---@param a ddprt.Box
---@param b ddprt.Box
---@return ddprt.Box?
function blocks.intersection(a, b)
  local offsets, sizes = {}, {}
  for dim = 1, #a.sizes do
    offsets[dim] = math.max(a.offsets[dim], b.offsets[dim])
    sizes[dim] = math.min(a.offsets[dim] + a.sizes[dim], b.offsets[dim] + b.sizes[dim]) - offsets[dim]
    if sizes[dim] <= 0 then return nil end
  end
  return { offsets = offsets, sizes = sizes }
end

---@class ddprt.BoxTree: ddprt.Box
---@field index integer? at a leaf, in the list
---@field halves ddprt.BoxTree[]?

---@param leaves ddprt.BoxTree[] not empty
---@return ddprt.BoxTree
local function tree_of(leaves)
  if #leaves == 1 then return leaves[1] end
  local tree, widest, most = { offsets = {}, sizes = {} }, 1, -1
  for dim = 1, #leaves[1].sizes do
    local first, stop, covered = math.huge, 0, 0
    for _, leaf in ipairs(leaves) do
      first, stop = math.min(first, leaf.offsets[dim]), math.max(stop, leaf.offsets[dim] + leaf.sizes[dim])
      covered = covered + leaf.sizes[dim]
    end
    tree.offsets[dim], tree.sizes[dim] = first, stop - first
    if (stop - first) / covered > most then
      widest, most = dim, (stop - first) / covered
    end
  end
  table.sort(leaves, function(a, b)
    return a.offsets[widest] < b.offsets[widest]
  end)
  local low, high = {}, {}
  for index, leaf in ipairs(leaves) do
    table.insert(index <= #leaves / 2 and low or high, leaf)
  end
  tree.halves = { tree_of(low), tree_of(high) }
  return tree
end

--- Returns a function that calls `visit` for each box of a tiling that overlaps `box`, without trying them all.
---@param tiling ddprt.Box[]
---@return fun(box: ddprt.Box, visit: fun(index: integer, shared: ddprt.Box))
function blocks.finder(tiling)
  local leaves = {}
  for index, box in ipairs(tiling) do
    if tensor.count_of(box.sizes) > 0 then
      leaves[#leaves + 1] = { offsets = box.offsets, sizes = box.sizes, index = index }
    end
  end
  local function search(tree, box, visit)
    local shared = tree and blocks.intersection(tree, box)
    if not shared then return end
    if tree.index then return visit(tree.index, shared) end
    search(tree.halves[1], box, visit)
    search(tree.halves[2], box, visit)
  end
  local root = #leaves > 0 and tree_of(leaves) or nil
  return function(box, visit)
    search(root, box, visit)
  end
end

--- The view of `box` in a tensor whose first element lies at `origin`; the tensor itself if that is all of it.
---@param t ddprt.Tensor
---@param origin integer[]
---@param box ddprt.Box
---@return ddprt.Tensor
function blocks.view(t, origin, box)
  for dim, size in ipairs(t:shape()) do
    if box.sizes[dim] ~= size then t = t:narrow(dim, box.offsets[dim] - origin[dim], box.sizes[dim]) end
  end
  return t
end

--- A box is a signed sum of the orthants that start at its corners, and orthants are independent. So the boxes tile the
--- shape just when their corners cancel its own. Corners on the far edges start nothing inside it, and are left out.
---@param weights table<string, integer>
---@param shape integer[]
---@param box ddprt.Box
---@param sign integer
local function add_corners(weights, shape, box, sign)
  local function add(dim, corner, weight)
    if dim > #shape then
      weights[corner] = (weights[corner] or 0) + weight
      return
    end
    local stop = box.offsets[dim] + box.sizes[dim]
    add(dim + 1, ("%s%016d,"):format(corner, box.offsets[dim]), weight)
    if stop < shape[dim] then add(dim + 1, ("%s%016d,"):format(corner, stop), -weight) end
  end
  if tensor.count_of(box.sizes) > 0 then add(1, "", sign) end
end

--- Says why the boxes do not tile the shape; nil if they do.
---@param shape integer[]
---@param list ddprt.Box[] each with the shape's dimensions
---@return string?
function blocks.tiling_problem(shape, list)
  local weights = {}
  add_corners(weights, shape, blocks.whole(shape), -1)
  for index, box in ipairs(list) do
    for dim, size in ipairs(shape) do
      if box.offsets[dim] + box.sizes[dim] > size then
        return ("shard %d reaches outside the shape %s"):format(index, tensor.show_shape(shape))
      end
    end
    add_corners(weights, shape, box, 1)
  end
  local first
  for corner, weight in pairs(weights) do
    if weight ~= 0 and (not first or corner < first) then first = corner end
  end
  if not first then return nil end
  local element, holders = { offsets = {}, sizes = {} }, {}
  for offset in first:gmatch "%d+" do
    table.insert(element.offsets, tonumber(offset))
    table.insert(element.sizes, 1)
  end
  for index, box in ipairs(list) do
    if blocks.intersection(box, element) then holders[#holders + 1] = index end
  end
  local where = tensor.show_shape(element.offsets)
  if #holders == 0 then return "the shards leave a gap: none holds the element at " .. where end
  return ("shards %d and %d overlap: both hold the element at %s"):format(holders[1], holders[2], where)
end

return blocks
