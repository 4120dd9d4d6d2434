--- SparseLoCo (Sarfi et al., 2025): the largest values of each tile, in 2 bits each, with error feedback that decays.
--- The paper applies it to the weights' change under local SGD, as `methods.sparseloco` does.
local ddprt = require "ddprt"
local tiled = require "ddprt.hooks.shared.tiled"

local ALL = { dim = { 1, 2, 3 } }

local accumulate = ddprt.fuse(function(residual, buffer, decay)
  residual:mul(decay):add(buffer)
end)

--- Returns a code from 0 to 3 for each value, and what each code stands for: the mean of the values that got it.
---@param values ddprt.Tensor
---@return ddprt.Tensor codes
---@return ddprt.Tensor levels
local function quantize(values)
  local step = values:std(ALL):mul(1.5)
  step:where(step:gt(0), 1)
  local codes = values:clone():sub(values:mean(ALL)):div(step):add(2):round():clamp(0, 3):to "i32"
  return codes, ddprt.zeros(4, { device = values:device() }):scatter_mean(codes, values)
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

      for _, part in ipairs(parts) do
        local values, positions = part.residual:topk(part.k, tiled.LARGEST)
        part.positions, part.codes, part.levels = positions, quantize(values)
        part.residual:scatter(positions, values:sub(part.levels:gather(part.codes)), tiled.IN_TILES):close()
      end

      local fields = { { "levels", bits = 32 }, { "positions", bits = position_bits }, { "codes", bits = 2 } }
      tiled.allgather(comm, parts, fields)

      for _, part in ipairs(parts) do
        -- Each rank's codes pick from its own column of levels.
        local values = part.levels:view(4, comm.size):gather(part.codes:view(-1, comm.size), { dim = 1 })
        tiled.average(part, values:view(-1), comm, options)
      end
    end
  end,
}
