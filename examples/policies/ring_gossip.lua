-- Decentralised SGD (Lian et al., 2017): after each step a rank averages its weights with its two neighbours' on a
-- ring. No collective involves all ranks until the default on_finish averages the replicas.
--   ddprt train -n 4 examples/mlp.lua --policy examples/policies/ring_gossip.lua
local ddprt = require "ddprt"

return {
  on_gradients = function() end,
  on_weights = function(bucket)
    local comm, weights = bucket:comm(), bucket:weights()
    local left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    local from_left = comm:sendrecv(weights, right, ddprt.zeros_like(weights), left)
    local from_right = comm:sendrecv(weights, left, ddprt.zeros_like(weights), right)
    weights:add(from_left):add(from_right):div(3)
  end,
}
