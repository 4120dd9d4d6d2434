--- What the hooks that keep the largest values of each tile share: their options, and the way to the other ranks.
local ddprt = require "ddprt"
local check = ddprt.check

local tiled = { IN_TILES = { dim = { 3, 4 } }, LARGEST = { dim = { 3, 4 }, magnitude = true } }

---@param defaults { decay: number, k: integer }
---@return table<string, ddprt.DeclaredOption>
function tiled.options(defaults)
  return {
    decay = { default = defaults.decay, kind = check.share, help = "the share of the residual that a round keeps" },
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

--- A parameter. A hook adds the tensors that it sends as further fields.
---@class ddprt.TiledPart: { [string]: any }
---@field gradient ddprt.Tensor
---@field tiles ddprt.Tensor of the gradient
---@field residual ddprt.Tensor its tiles, which the hook closes so that a step's undoing needs no copy
---@field k integer

--- The bucket's parameters that are not empty, and the bits that a position in their tiles takes.
---@param bucket ddprt.Bucket
---@param options { tile: integer, k: integer }
---@return ddprt.TiledPart[]
---@return integer
function tiled.parts(bucket, options)
  local parts, bits, residuals = {}, 12, bucket:split(bucket:residual())
  for index, gradient in ipairs(bucket:gradients()) do
    if gradient:numel() > 0 then
      local tiles, residual = gradient:tiles(options.tile), residuals[index]:tiles(options.tile)
      local shape = tiles:shape()
      local size = shape[3] * shape[4]
      table.insert(parts, { gradient = gradient, tiles = tiles, residual = residual, k = math.min(options.k, size) })
      while 2 ^ bits < size do
        bits = bits < 16 and bits + 1 or 32
      end
    end
    residuals[index]:close()
  end
  return parts, bits
end

--- The fields of all parts, end to end, as bytes. Also returns where each field lies in those.
---@param parts ddprt.TiledPart[]
---@param fields { [1]: string, bits: integer }[]
---@return ddprt.Tensor
---@return { nbytes: integer, count: integer, dtype: ddprt.Dtype }[]
local function pack(parts, fields)
  local packed, layout = {}, {}
  for place, field in ipairs(fields) do
    local tensors = {}
    for index, part in ipairs(parts) do
      tensors[index] = part[field[1]]
    end
    local joined = ddprt.cat(tensors)
    packed[place] = field.bits == 32 and joined:view "u8" or joined:pack_bits(field.bits)
    layout[place] = { nbytes = packed[place]:numel(), count = joined:numel(), dtype = joined:dtype() }
    joined:close()
  end
  return ddprt.cat(packed), layout
end

--- Sends some fields of all parts in one collective: i32 in so many `bits` each, or anything of 32 bits as it is. Each
--- field then holds all ranks' values, with its last dimension as many times longer, and the rank changing fastest.
---@param comm ddprt.Comm
---@param parts ddprt.TiledPart[]
---@param fields { [1]: string, bits: integer }[]
function tiled.allgather(comm, parts, fields)
  if #parts == 0 then return end
  local payload, layout = pack(parts, fields)
  local payloads, start = comm:allgather(payload, { equal = true }), 0
  for place, field in ipairs(fields) do
    local name, count, nbytes, dtype = field[1], layout[place].count, layout[place].nbytes, layout[place].dtype
    local all = ddprt.zeros({ count, comm.size }, { dtype = dtype, device = payload:device() })
    for rank, received in ipairs(payloads) do
      local bytes = received:narrow(1, start, nbytes)
      local values = field.bits == 32 and bytes:clone():view(dtype) or bytes:unpack_bits(count, field.bits)
      all:narrow(2, rank - 1, 1):copy(values):close()
      values:close()
    end
    local offset = 0
    for _, part in ipairs(parts) do
      local own, shape = part[name], part[name]:shape()
      shape[#shape] = shape[#shape] * comm.size
      part[name], offset = all:narrow(1, offset, own:numel()):view(shape), offset + own:numel()
      own:close()
    end
    start = start + nbytes
  end
end

--- Makes the part's gradient the mean of all ranks' values at its positions, and zero elsewhere.
---@param part ddprt.TiledPart
---@param values ddprt.Tensor
---@param comm ddprt.Comm
---@param options { average: "senders"|"ranks" }
function tiled.average(part, values, comm, options)
  part.gradient:fill(0)
  if options.average == "ranks" then
    part.tiles:scatter_add(part.positions, values:div(comm.size), tiled.IN_TILES)
  else
    part.tiles:scatter_mean(part.positions, values, tiled.IN_TILES)
  end
end

return tiled
