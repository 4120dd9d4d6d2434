-- Deep Gradient Compression (Lin et al., 2018). Momentum is applied before the sparsification, so the optimizer must
-- add none, and that is why this is a method. Vectors are averaged exactly.
--   ddprt train -n 2 examples/cnn.lua --method examples/methods/dgc.lua
local ddprt = require "ddprt"

local MOMENTUM, ONE_IN = 0.9, 1000

local function hook(bucket, state)
  local comm = bucket:comm()
  state.velocity = state.velocity or ddprt.zeros_like(bucket:buffer())
  local velocities = bucket:split(state.velocity:mul(MOMENTUM):add(bucket:buffer()))
  local residuals = bucket:split(bucket:residual())
  for index, gradient in ipairs(bucket:gradients()) do
    local u, v = velocities[index], residuals[index]
    if #gradient:shape() < 2 then
      comm:allreduce(gradient:copy(u), "mean")
    else
      local values, positions = v:add(u):topk(math.ceil(v:numel() / ONE_IN), { magnitude = true })
      v:scatter(positions, 0)
      u:scatter(positions, 0) -- old momentum would push a value that has just been sent too far
      ddprt.compress.topk_decode(gradient, comm:allgather(values), comm:allgather(positions))
    end
  end
end

return { hook = hook, optimizer = ddprt.optim.sgd() }
