-- Deep Gradient Compression (Lin et al., 2018). Momentum is applied before the sparsification, so the optimizer must
-- add none, and that is why this is a method. Vectors are averaged exactly.
--   ddprt train -n 2 examples/cnn.lua --method examples/methods/dgc.lua
local ddprt = require "ddprt"

local MOMENTUM, ONE_IN = 0.9, 1000

local function reduce(bucket, state, one_in)
  local comm = bucket:comm()
  state.velocity = state.velocity or ddprt.zeros_like(bucket:buffer())
  local velocities = bucket:split(state.velocity:mul(MOMENTUM):add(bucket:buffer()))
  local residuals = bucket:split(bucket:residual())
  for index, gradient in ipairs(bucket:gradients()) do
    local u, v = velocities[index], residuals[index]
    if #gradient:shape() < 2 then
      comm:allreduce(gradient:copy(u), "mean")
    else
      local values, positions = v:add(u):topk(math.ceil(v:numel() / one_in), { magnitude = true })
      v:scatter(positions, 0)
      u:scatter(positions, 0) -- old momentum would push a value that has just been sent too far
      ddprt.compress.topk_decode(gradient, comm:allgather(values), comm:allgather(positions))
    end
  end
end

return ddprt.method {
  name = "dgc",
  options = {
    lr = { default = 0.03, help = "as for SGD with momentum; the job's schedule keeps its shape" },
    warmup = { default = 0, kind = ddprt.check.whole, help = "rounds in which the share sent falls from a quarter" },
  },
  make = function(options)
    local function hook(bucket, state)
      local done = (bucket:round() - 1) / math.max(options.warmup, 1)
      reduce(bucket, state, bucket:round() > options.warmup and ONE_IN or 4 * (ONE_IN / 4) ^ done)
    end
    -- What is sent has been saved up for many steps, and clipping it would throw most of that away.
    return { hook = hook, optimizer = ddprt.optim.sgd { lr = options.lr }, clip_norm = false }
  end,
}
