-- Stochastic gradient push (Assran et al., 2019) on the one-peer exponential graph: after each step a rank keeps half
-- of its weights, and pushes half to the rank 1, 2, 4, ... places ahead, in turn. That is half of ring_gossip's bytes,
-- and a change reaches all W ranks in log2(W) steps, not W / 2. Each rank also receives one half, so the paper's
-- push-sum weights stay 1, and are left out.
--   ddprt train -n 4 examples/mlp.lua --policy examples/policies/exponential_gossip.lua
local ddprt = require "ddprt"

--- How far ahead the peer is in a round, counted from 1.
local function distance(round, ranks)
  local distances = {}
  while 2 ^ #distances < ranks do
    table.insert(distances, 2 ^ #distances)
  end
  return distances[(round - 1) % #distances + 1]
end

local mix = ddprt.fuse(function(own, pushed)
  own:mul(0.5):add(pushed, 0.5)
end)

return ddprt.policy {
  name = "exponential_gossip",
  starts_apart = true,
  options = { period = { default = 1, kind = ddprt.check.count, help = "steps between pushes" } },
  make = function(options)
    return {
      on_gradients = function() end,
      on_weights = function(bucket)
        local comm = bucket:comm()
        if comm.size == 1 or bucket:step() % options.period ~= 0 then return end
        local ahead, weights = distance(bucket:step() / options.period, comm.size), bucket:weights()
        local to, from = (comm.rank + ahead) % comm.size, (comm.rank - ahead) % comm.size
        mix(weights, comm:sendrecv(weights, to, bucket:buffer(), from)) -- the optimizer is done with the buffer
      end,
    }
  end,
}
