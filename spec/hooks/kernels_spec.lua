local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

describe("what the built-ins use #cpu", function()
  together(3, devices.cpu, function(case)
    case("with_wire sends f32 in 16 bits", function(ddprt, world, kit)
      local narrowed, value = world:with_wire "bf16", 1 + 2 ^ -10 -- bf16 has 7 bits after the point
      assert.are.same({ false, "bf16" }, { world.wire, narrowed.wire })
      assert.are.equal(1, narrowed:allreduce(ddprt.tensor { value }, "mean"):item())
      assert.are.equal(value, narrowed:allreduce(ddprt.tensor { value }, "mean", { exact = true }):item())
      kit.refuses("one of f16, bf16", world.with_wire, world, "f32")
    end)

    case("allgather fills `out` with uneven blocks", function(ddprt, world)
      local whole, mine = ddprt.zeros(4), ddprt.zeros(world.rank == 0 and 2 or 1):fill(world.rank + 1)
      world:allgather(mine, { out = whole })
      assert.are.same({ 1, 1, 2, 3 }, whole:totable())
    end)

    case("quantize_size is the length of a payload", function(ddprt)
      -- Two blocks of 37 values at 2 bits take 2 + 3 words each, and the last value 2 + 1.
      local format = { bits = 2, block = 37 }
      assert.are.equal(13, ddprt.compress.quantize_size(75, format))
      assert.are.equal(13, ddprt.compress.quantize_encode(ddprt.zeros(75), format):numel())
    end)

    case("ddprt.update takes a step of SGD or Adam", function(ddprt, _, kit)
      local weights, gradients, velocity = ddprt.tensor { 1, 2 }, ddprt.tensor { 4, -8 }, ddprt.tensor { 2, 2 }
      ddprt.update.sgd(weights, gradients, 0.5, { velocity = velocity, momentum = 0.5 })
      assert.are.same({ { -1.5, 5.5 }, { 5, -7 } }, { weights:totable(), velocity:totable() })
      kit.refuses("give a velocity and a momentum", ddprt.update.sgd, weights, gradients, 0.5, { momentum = 0.5 })
      -- Adam's first step is the learning rate against the gradient's sign.
      ddprt.update.adam(weights, gradients, 0.5, { mean = ddprt.zeros(2), square = ddprt.zeros(2), step = 1 })
      kit.close({ -2, 6 }, weights:totable(), 1e-6)
      kit.refuses("adam needs mean, square and step", ddprt.update.adam, weights, gradients, 0.5)
    end)
  end)
end)
