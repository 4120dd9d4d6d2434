--- What the hooks that keep the largest values of each tile share: their options, and the way to the other ranks.
local ddprt = require "ddprt"
local check = ddprt.check

local tiled = { IN_TILES = { dim = { 3, 4 } }, LARGEST = { dim = { 3, 4 }, magnitude = true } }

---@param defaults { decay: number, k: integer }
---@return table<string, ddprt.DeclaredOption>
function tiled.options(defaults)
  return {
    decay = { default = defaults.decay, kind = check.share, help = "the share of what is unsent that a round keeps" },
    tile = { default = 64, kind = check.count, help = "each side is cut by its largest divisor up to this" },
    k = { default = defaults.k, kind = check.count, help = "the values that each tile sends" },
    average = {
      default = "senders",
      kind = check.kind('"senders" or "ranks"', function(name)
        return name == "senders" or name == "ranks"
      end),
      help = 'a position is the mean over the "senders" that chose it, or over all "ranks"',
    },
  }
end

--- The tiles of each parameter that is not empty, in a tensor that is laid out as the bucket is. Close those of a
--- state: one that has no open view needs no copy for a step's undoing.
---@param bucket ddprt.Bucket
---@param flat ddprt.Tensor
---@param options { tile: integer }
---@return ddprt.Tensor[]
function tiled.cut(bucket, flat, options)
  local all = {}
  for _, view in ipairs(bucket:split(flat)) do
    if view:numel() > 0 then table.insert(all, view:tiles(options.tile)) end
    view:close()
  end
  return all
end

--- A parameter. A hook adds the tensors that it sends as further fields.
---@class ddprt.TiledPart: { [string]: any }
---@field gradient ddprt.Tensor
---@field tiles ddprt.Tensor of the gradient
---@field k integer

--- The bucket's parameters that are not empty, and the bits that a position in their tiles takes.
---@param bucket ddprt.Bucket
---@param options { tile: integer, k: integer }
---@return ddprt.TiledPart[]
---@return integer
function tiled.parts(bucket, options)
  local parts, bits = {}, 12
  for _, gradient in ipairs(bucket:gradients()) do
    if gradient:numel() > 0 then
      local tiles = gradient:tiles(options.tile)
      local shape = tiles:shape()
      local size = shape[3] * shape[4]
      table.insert(parts, { gradient = gradient, tiles = tiles, k = math.min(options.k, size) })
      while 2 ^ bits < size do
        bits = bits < 16 and bits + 1 or 32
      end
    end
  end
  return parts, bits
end

--- A field of every part that travels: i32 in so many `bits` each, or anything of 32 bits as it is.
---@alias ddprt.TiledField { [1]: string, bits: integer, by_rank: boolean? }

--- Closing is optional. It lets the next tensors reuse this memory while it is in the cache.
---@param tensors ddprt.Tensor[]
local function close_all(tensors)
  for _, t in ipairs(tensors) do
    t:close()
  end
end

--- Returns the field of all parts as bytes, and what `unpack_field` needs.
---@param parts ddprt.TiledPart[]
---@param field ddprt.TiledField
---@param ranks integer
---@return ddprt.Tensor
---@return { nbytes: integer, count: integer, dtype: ddprt.Dtype, shapes: integer[][] }
local function pack(parts, field, ranks)
  local tensors, shapes = {}, {}
  for index, part in ipairs(parts) do
    tensors[index] = part[field[1]]
    local shape = field.by_rank and { tensors[index]:numel(), 1 } or tensors[index]:shape()
    shapes[index], shape[#shape] = shape, shape[#shape] * ranks
  end
  local joined = ddprt.cat(tensors)
  local bytes = field.bits == 32 and joined:view "u8" or joined:pack_bits(field.bits)
  local layout = { nbytes = bytes:numel(), count = joined:numel(), dtype = joined:dtype(), shapes = shapes }
  close_all(tensors)
  joined:close()
  return bytes, layout
end

--- Returns the field's values, with a column for each rank.
---@param payloads ddprt.Tensor[]
---@param start integer of the field's bytes
---@param bits integer
---@param layout table
---@return ddprt.Tensor
local function unpack_field(payloads, start, bits, layout)
  local columns = {}
  for rank, payload in ipairs(payloads) do
    local bytes = payload:narrow(1, start, layout.nbytes)
    local values = bits == 32 and bytes:clone():view(layout.dtype) or bytes:unpack_bits(layout.count, bits)
    columns[rank] = values:view(-1, 1)
    values:close()
  end
  local all = ddprt.cat(columns, { dim = 2 })
  close_all(columns)
  if all:dtype() == layout.dtype then return all end
  local widened = all:to(layout.dtype)
  all:close()
  return widened
end

--- Sends some fields of all parts in one collective. Each field then holds all ranks' values, the rank changing
--- fastest: in a last dimension that is so much longer, or with `by_rank` as a matrix with a column for each rank.
---@param comm ddprt.Comm
---@param parts ddprt.TiledPart[]
---@param fields ddprt.TiledField[]
function tiled.allgather(comm, parts, fields)
  if #parts == 0 then return end
  local packed, layouts, start = {}, {}, 0
  for place, field in ipairs(fields) do
    packed[place], layouts[place] = pack(parts, field, comm.size)
  end
  local payloads = comm:allgather(ddprt.cat(packed), { equal = true })
  for place, field in ipairs(fields) do
    local all = unpack_field(payloads, start, field.bits, layouts[place])
    for index, view in ipairs(all:split(layouts[place].shapes)) do
      parts[index][field[1]] = view
    end
    start = start + layouts[place].nbytes
    all:close()
  end
end

--- Makes the part's gradient the mean of all ranks' values at its positions, and zero elsewhere. It closes both.
---@param part ddprt.TiledPart
---@param values ddprt.Tensor
---@param comm ddprt.Comm
---@param options { average: "senders"|"ranks" }
function tiled.average(part, values, comm, options)
  local flat = values:view(-1)
  part.gradient:fill(0)
  if options.average == "ranks" then
    part.tiles:scatter_add(part.positions, flat:div(comm.size), tiled.IN_TILES)
  else
    part.tiles:scatter_mean(part.positions, flat, tiled.IN_TILES)
  end
  close_all { flat, values, part.positions }
end

return tiled
