local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function on_any_ranks(case)
  case("follow their definitions on any shapes, with either average", function()
    local shapes = {
      { "conv", { 12, 4, 2, 3 } },
      { "empty", { 0, 3 } },
      { "vector", { 130 } },
      { "prime rows", { 67, 4 } },
      { "prime", { 11, 13 } },
      { "one", { 1 } },
      { "scalar", {} },
    }
    for _, name in ipairs { "demo", "sparseloco" } do
      for _, options in ipairs { { tile = 8, k = 3, decay = 0.5 }, { k = 9, average = "ranks" } } do
        require("spec.hooks.support.tiled_reference").check(name, { shapes = shapes, options = options, steps = 2 })
      end
    end
  end)
end

local function cases(case)
  case("follow their definitions with the defaults, in one collective", function(ddprt)
    local Comm = getmetatable(ddprt.world())
    local allgather, calls = Comm.allgather, 0
    function Comm.allgather(...)
      calls = calls + 1
      return allgather(...)
    end
    local check = require("spec.hooks.support.tiled_reference").check
    local shapes = { { "matrix", { 64, 128 } }, { "bias", { 64 } } }
    check("demo", { shapes = shapes, steps = 2 })
    local run = check("sparseloco", { shapes = shapes, steps = 2 })
    Comm.allgather = allgather
    assert.same({ 4, 3 * 64 * 14 / 8 + 2 * 16 }, { calls, run.record.payload_bytes })
  end)

  case("widen the positions for tiles of over 4096", function()
    local check = require("spec.hooks.support.tiled_reference").check
    check("demo", { shapes = { { "w", { 65, 65 } } }, options = { tile = 65 }, steps = 1, position_bits = 13 })
    for count, bits in pairs { [2 ^ 16] = 16, [2 ^ 16 + 500] = 32 } do
      local options = { tile = 1e5, k = 300 }
      check("sparseloco", { shapes = { { "w", { count } } }, options = options, steps = 1, position_bits = bits })
    end
  end)

  case("take extreme scales, and go inside wrappers", function(ddprt)
    local hooks = ddprt.hooks
    local function wrap(hook)
      return hooks.fp16(hooks.warmup(0, hooks.per_parameter { { "", hook } }))
    end
    for _, name in ipairs { "demo", "sparseloco" } do
      for _, scale in ipairs { 2 ^ -110, 2 ^ 120 } do
        local given = { shapes = { { "w", { 32, 32 } } }, options = { k = 500 }, scale = scale, wrap = wrap, steps = 2 }
        require("spec.hooks.support.tiled_reference").check(name, given)
      end
    end
  end)

  case("give the lower position a tie, and count a rank that chose a zero", function(ddprt, _, kit)
    local given = { { 0, 0, 0, 0 }, { 6, -6, 6, 6 }, { 0, 3, 0, -3 } }
    local results = kit.run(ddprt.hooks.sparseloco { k = 1 }, { { "w", { 4 } } }):step(function(_, rank)
      return given[rank + 1]
    end)
    assert.same({ 3, 3, 0, 0 }, results.w)
  end)

  case("send zeros for zeros, and take a bucket with no values", function(ddprt, _, kit)
    local zeros = kit.reference.zeros
    for _, hook in ipairs { ddprt.hooks.demo, ddprt.hooks.sparseloco } do
      local run = kit.run(hook, { { "empty", { 0 } }, { "w", { 16, 16 } } }, { bucket_mb = 1e-6 })
      assert.equal(2, #run.engine.tensors)
      kit.close(zeros(256), run:step(run:drawn_from(zeros)).w, 0)
      assert.is_falsy(run.engine.run.skipped)
    end
  end)

  case("keep each scalar's own momentum under a mask that changes", function(ddprt, world, kit)
    local reference, options, residuals = kit.reference, { tile = 8, k = 3, decay = 0.5 }, {}
    local policy = {
      on_gradients = function(bucket)
        local mask = ddprt.zeros(20, { dtype = "u8" })
        mask:narrow(1, bucket:step(), 16):fill(1)
        bucket:buffer():where(mask, 0)
        bucket:reduce { mask = mask }
      end,
    }
    local run = kit.run(ddprt.hooks.demo(options), { { "w", { 20 } } }, { policy = policy })
    for step = 1, 3 do
      local results, _, given = run:step()
      local packed, gradients = {}, {}
      for index = 1, world.size do
        residuals[index] = residuals[index] or reference.zeros(20)
        packed[index] = reference.slice(residuals[index], step, 16)
        gradients[index] = reference.slice(given.w[index], step, 16)
      end
      for i, value in ipairs((require("spec.hooks.support.tiled_reference").demo(packed, gradients, {}, options, 1))) do
        assert.equal(value > 0 and 1 or -1, results.w[step + i])
      end
      for index = 1, world.size do
        table.move(packed[index], 1, 16, step + 1, residuals[index])
      end
    end
  end)

  case("skip a step in which their own state overflows", function(ddprt, _, kit)
    local large = kit.reference.list(2 ^ 8, function(i)
      return i % 3 == 0 and 3e38 or 2e38
    end)
    for _, hook in ipairs { ddprt.hooks.demo { k = 1 }, ddprt.hooks.sparseloco { k = 1 } } do
      local run = kit.run(hook, { { "w", { 16, 16 } } })
      for _ = 1, 2 do
        run.views.w:copy(ddprt.tensor(large))
        run:reduce()
      end
      assert.is_true(run.engine.run.skipped)
      assert.is_true(run.weights.w:norm(math.huge) < math.huge)
    end
  end)

  case("make methods: signs that are not clipped, and a change with no outer momentum", function(ddprt, world, kit)
    local simulate, tiled = require "spec.policies.simulate", require "spec.hooks.support.tiled_reference"
    local reference, shape, options = kit.reference, { 6, 10 }, { tile = 5, k = 4, decay = 0.75 }
    local function gradients(step)
      return reference.list(world.size, function(index)
        return kit.noise(60, 10 * step + index)
      end)
    end
    local function train(method, clip_norm)
      local function gradient(step, rank, index)
        return gradients(step)[rank + 1][index]
      end
      local keys = { method = method, clip_norm = clip_norm }
      return simulate.run({ steps = 4, shapes = { shape }, gradient = gradient, keys = keys }).weights[4]
    end

    local weights, residuals = reference.zeros(60), {}
    for step = 1, 4 do
      for i, value in ipairs((tiled.demo(residuals, gradients(step), shape, options, 0.125))) do
        weights[i] = (1 - 0.125 * 0.5) * weights[i] - 0.125 * value / math.abs(value)
      end
    end
    local demo = ddprt.methods.demo { tile = 5, k = 4, decay = 0.75, lr = 0.125, weight_decay = 0.5 }
    kit.close(weights, train(demo, 0.01), 1e-6, "demo")

    for _, outer_lr in ipairs { 1, 0.5 } do
      weights, residuals = reference.zeros(60), {}
      for step = 1, 3, 2 do
        local changes = reference.list(world.size, function(index)
          return reference.scaled(reference.add(gradients(step)[index], gradients(step + 1)[index]), -simulate.LR)
        end)
        weights = reference.add(weights, tiled.sparseloco(residuals, changes, shape, options), outer_lr)
      end
      local sparseloco = ddprt.methods.sparseloco { tile = 5, k = 4, decay = 0.75, period = 2, outer_lr = outer_lr }
      kit.close(weights, train(sparseloco), 1e-6, "sparseloco")
    end
  end)

  case("refuse bad options, and a second error feedback", function(ddprt, _, kit)
    local hooks = ddprt.hooks
    kit.refuses('"senders" or "ranks"', hooks.demo, { average = "all" })
    kit.refuses("at most 4096", hooks.demo, { tile = 5000 })
    kit.refuses("decay", hooks.sparseloco, { decay = 1.5 })
    kit.refuses("feedback", hooks.error_feedback, hooks.sparseloco)
  end)
end

devices.describe("demo and sparseloco", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 3, 8 } or { 3 }) do
    together(ranks, device, function(case)
      on_any_ranks(case)
      if ranks == 3 then cases(case) end
    end)
  end
end)
