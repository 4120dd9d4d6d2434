-- Accordion (Agarwal et al., 2021): PowerSGD at a high rank for the layers whose gradient norm is changing fast, or
-- whose learning rate has just dropped, and at a low rank for the others.
local ddprt = require "ddprt"

local LOW, HIGH, CHANGE, INTERVAL = 1, 4, 0.5, 50

local powersgd = ddprt.hooks.powersgd {
  rank = function(name, _, state)
    return state.layers[name].rank
  end,
}
local without_layers = ddprt.hooks.powersgd { rank = HIGH }

return function(bucket, state)
  if bucket:is_packed() then return bucket:call("packed", without_layers) end -- a mask leaves no layers to follow
  local names, gradients = bucket:names(), bucket:gradients()
  state.layers = state.layers or {}
  for index, name in ipairs(names) do
    state.layers[name] = state.layers[name] or { rank = HIGH, sum = ddprt.zeros_like(gradients[index]) }
  end

  powersgd(bucket, state) -- called directly, so that it shares this state

  -- The gradients are now the same on all ranks, and so is every decision.
  for index, name in ipairs(names) do
    local layer = state.layers[name]
    layer.sum:add(gradients[index])
    if bucket:round() % INTERVAL == 0 then
      local norm, last = layer.sum:norm(), layer.norm
      local is_critical = not last or math.abs(norm - last) >= CHANGE * last or bucket:lr() < layer.lr
      layer.rank, layer.norm, layer.lr = is_critical and HIGH or LOW, norm, bucket:lr()
      layer.sum:fill(0)
    end
  end
end
