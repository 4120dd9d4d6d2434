--- SparseLoCo (Sarfi et al., 2025): the largest values of each tile, in 2 bits each, with error feedback that decays.
--- The paper applies it to the weights' change under local SGD, as `methods.sparseloco` does.
local ddprt = require "ddprt"
local tiled = require "ddprt.hooks.shared.tiled"

local accumulate = ddprt.fuse(function(residual, buffer, decay)
  residual:mul(decay):add(buffer)
end)

--- Returns a code from 0 to 3 for each value, and makes each code's level the mean of the values that got it.
---@param values ddprt.Tensor
---@param levels ddprt.Tensor
---@param scalar ddprt.Into a number on the device, so that the host need not wait
---@return ddprt.Tensor
local function quantize(values, levels, scalar)
  local centred = values:clone():sub(values:mean(scalar))
  local step = values:std(scalar):mul(1.5)
  local codes = centred:div(step:where(step:gt(0), 1)):add(2):round():clamp(0, 3):to "i32"
  centred:close()
  levels:scatter_mean(codes, values)
  return codes
end

return ddprt.hook {
  name = "sparseloco",
  help = "the largest values of each tile in 2 bits, with error feedback that decays",
  options = tiled.options { decay = 0.95, k = 64 },
  error_feedback = true,
  make = function(options)
    return function(bucket)
      accumulate(bucket:residual(), bucket:buffer(), options.decay)
      local comm, parts, position_bits = bucket:comm(), tiled.parts(bucket, options)
      local here = { device = bucket:buffer():device() }
      local levels, scalar = ddprt.zeros({ #parts, 4 }, here), { out = ddprt.zeros({}, here) }

      for index, residual in ipairs(tiled.cut(bucket, bucket:residual(), options)) do
        local part = parts[index]
        local values, positions = residual:topk(part.k, tiled.LARGEST)
        part.positions, part.levels = positions, levels:narrow(1, index - 1, 1)
        part.codes = quantize(values, part.levels, scalar)
        local decoded = part.levels:gather(part.codes)
        residual:scatter(positions, values:sub(decoded), tiled.IN_TILES):close()
        values:close()
        decoded:close()
      end

      tiled.allgather(comm, parts, {
        { "levels", bits = 32, by_rank = true },
        { "positions", bits = position_bits },
        { "codes", bits = 2, by_rank = true },
      })

      for _, part in ipairs(parts) do
        local decoded = part.levels:gather(part.codes, { dim = 1 }) -- each rank's codes pick from its own levels
        tiled.average(part, decoded, comm, options)
        part.codes:close()
      end
    end
  end,
}
