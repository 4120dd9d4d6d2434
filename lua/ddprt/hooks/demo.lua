--- DeMo, decoupled momentum (Peng, Quesnelle and Kingma, 2024): each rank keeps its own momentum, and sends only the
--- strongest frequencies of each tile. The result is a sign, so give it to plain SGD, as `methods.demo` does.
local ddprt = require "ddprt"
local tiled = require "ddprt.hooks.shared.tiled"

local accumulate = ddprt.fuse(function(momentum, gradient, decay, lr)
  momentum:mul(decay):add(gradient, lr)
end)

return ddprt.hook {
  name = "demo",
  help = "the largest DCT coefficients in each tile of a local momentum; the result is a sign",
  options = tiled.options { decay = 0.999, k = 32 },
  error_feedback = true,
  make = function(options)
    if options.tile > 4096 then ddprt.check.fail "demo: tile can be at most 4096, the longest DCT" end
    return function(bucket)
      accumulate(bucket:residual(), bucket:buffer(), options.decay, bucket:lr())
      local comm, parts, position_bits = bucket:comm(), tiled.parts(bucket, options)

      for _, part in ipairs(parts) do
        local coefficients = part.residual:dct()
        part.values, part.positions = coefficients:topk(part.k, tiled.LARGEST)
        -- The DCT is linear, so this subtracts the inverse DCT of what is sent from the momentum.
        coefficients:scatter(part.positions, 0, tiled.IN_TILES):idct():close()
      end

      tiled.allgather(comm, parts, { { "values", bits = 32 }, { "positions", bits = position_bits } })

      for _, part in ipairs(parts) do
        tiled.average(part, part.values, comm, options)
        part.tiles:idct()
        part.gradient:sign()
      end
    end
  end,
}
