local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function cases(case)
  case("is stochastic gradient push, with the weights sent once a round", function(_, world, kit)
    local reference, simulate = kit.reference, require "spec.policies.simulate"
    local COUNT, STEPS, hops = 41, 9, ({ [1] = {}, [3] = { 1, 2 }, [8] = { 1, 2, 4 } })[world.size]
    for period = 1, 2 do
      local policy = dofile "examples/policies/exponential_gossip.lua" { period = period }
      local shapes, keys = { { 1 }, { 37 }, { 1, 3, 1, 1 } }, { bucket_mb = 1e-6 }
      local got = simulate.run { steps = STEPS, shapes = shapes, keys = keys, policy = policy, finish = true }
      -- The paper's numerators, with its push-sum weight as one more element.
      local x = reference.list(world.size, function()
        return reference.list(COUNT + 1, function(i)
          return i > COUNT and 1 or 0
        end)
      end)
      for step = 1, STEPS do
        for rank, own in ipairs(x) do
          for i = 1, COUNT do
            own[i] = own[i] - simulate.LR * simulate.drifting(12)(step, rank - 1, i)
          end
        end
        local hop, mixed = step % period == 0 and hops[(step / period - 1) % #hops + 1], {}
        for rank = 0, hop and world.size - 1 or -1 do
          local peer = (rank + hop) % world.size + 1
          mixed[peer] = reference.mean { x[peer], x[rank + 1] }
        end
        x = hop and mixed or x
        local own = x[world.rank + 1]
        kit.close(reference.scaled(reference.slice(own, 0, COUNT), 1 / own[COUNT + 1]), got.weights[step], 1e-6)
        assert.equal(hop and 4 * COUNT or 0, got.payload[step])
      end
      kit.close(simulate.exact(STEPS, COUNT), got.final, 1e-6, "the mean at the end")
    end
  end)

  case("keeps the largest weights finite, and reaches the exact mean in log2(W) rounds", function(_, world, kit)
    local simulate = require "spec.policies.simulate"
    local function gradient(step, rank, index)
      return step > 3 and 0 or index == 1 and -2e38 or step == 1 and rank or 0
    end
    local policy = dofile "examples/policies/exponential_gossip.lua"
    local got = simulate.run { steps = 4, shapes = { { 2 } }, gradient = gradient, policy = policy() }
    kit.close({ 3e38 }, { got.final[1] }, 1e-6)
    if world.size == 8 then assert.equal(-simulate.LR * 3.5, got.weights[3][2]) end
  end)
end

devices.describe("the example of gossip on the exponential graph", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 3, 8 } or { 3 }) do
    together(ranks, device, cases)
  end
end)
