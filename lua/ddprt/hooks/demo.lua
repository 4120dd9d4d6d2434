--- DeMo, decoupled momentum (Peng, Quesnelle and Kingma, 2024): each rank keeps its own momentum, and sends only the
--- strongest frequencies of each tile. The result is a sign, so give it to plain SGD, as `methods.demo` does.
---
--- The DCT is linear, so the momentum is kept as its coefficients. Subtracting the inverse DCT of those that are sent
--- is then just zeroing them, which saves a transform and rounds nothing.
local ddprt = require "ddprt"
local tiled = require "ddprt.hooks.shared.tiled"

local accumulate = ddprt.fuse(function(momentum, gradient, decay, lr)
  momentum:mul(decay):add(gradient, lr)
end)

-- A fused pass also checks its result for inf and NaN, which saves the engine a pass.
local take_sign = ddprt.fuse(function(t)
  t:sign()
end)

---@param bucket ddprt.Bucket
---@param momentum ddprt.Tensor its DCT
---@param options table
local function reduce(bucket, momentum, options)
  local comm, parts, position_bits = bucket:comm(), tiled.parts(bucket, options)
  for _, part in ipairs(parts) do
    part.tiles:dct()
  end
  accumulate(momentum, bucket:buffer(), options.decay, bucket:lr())

  for index, coefficients in ipairs(tiled.cut(bucket, momentum, options)) do
    local part = parts[index]
    part.values, part.positions = coefficients:topk(part.k, tiled.LARGEST)
    coefficients:scatter(part.positions, 0, tiled.IN_TILES):close()
  end

  tiled.allgather(comm, parts, { { "values", bits = 32 }, { "positions", bits = position_bits } })

  for _, part in ipairs(parts) do
    tiled.average(part, part.values, comm, options)
    part.tiles:idct()
    take_sign(part.gradient)
  end
end

return ddprt.hook {
  name = "demo",
  help = "the largest DCT coefficients in each tile of a local momentum; the result is a sign",
  options = tiled.options { decay = 0.999, k = 32 },
  error_feedback = true,
  returns_update = true,
  make = function(options)
    if options.tile > 4096 then ddprt.check.fail "demo: tile can be at most 4096, the longest DCT" end
    return function(bucket, state)
      if bucket:is_packed() then
        -- A mask may pick other scalars in each round, and a residual stays with its own.
        local tiles = bucket:residual():tiles(options.tile):dct()
        reduce(bucket, bucket:residual(), options)
        tiles:idct():close()
      else
        state.momentum = state.momentum or ddprt.zeros_like(bucket:buffer(), { dtype = "f32" })
        reduce(bucket, state.momentum, options)
      end
    end
  end,
}
