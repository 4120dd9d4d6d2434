local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

devices.describe("policies", function(device)
  it("lose nothing that a hook owes, at a change of phase", function()
    process.ranks(2, function()
      local near, simulate = require("spec.support.expect").near, require "spec.policies.simulate"
      local shapes = { { 8, 10 }, { 20 }, { 4, 5 }, { 10, 8 } }
      for _, middle in ipairs {
        "hook=powersgd{rank=1}",
        "hook=warmup(1, error_feedback(quantize{bits=2}))",
        "hook=per_parameter{ {'^[03]', topk}, {'1', sign} }",
        "hook=topk{ratio=0.125}, policy=local_sgd{period=3}",
        "hook=topk{ratio=0.125}, policy=hierarchical{ {period=1, size=1}, {period=2} }",
        "hook=sign, policy=masked_accumulation{period=4, threshold=0}",
        "hook=sign, policy=phases{ {steps=5}, {policy=local_sgd} }",
      } do
        local policy = ("phases{ {steps=2}, {steps=5, %s}, {} }"):format(middle)
        local function gradient(step, rank, index) -- no sum is zero, so nothing freezes
          return 20 + simulate.drifting(0)(step, rank, index)
        end
        local keys = { bucket_mb = 1 }
        local got = simulate.run { policy = policy, steps = 9, shapes = shapes, gradient = gradient, keys = keys }
        assert(simulate.is_shared(got.weights[7]), policy)
        near(simulate.exact(8, 200, gradient), got.weights[8], 2e-3, policy)
        near(simulate.exact(9, 200, gradient), got.weights[9], 2e-3, policy)
      end
    end, device)
  end)

  it("stay equal through a warm-up, though an earlier phase had momenta of its own", function()
    process.ranks(2, function(ddprt)
      local simulate = require "spec.policies.simulate"
      for _, later in ipairs {
        "local_sgd{warmup=2, period=2}",
        "freezing{warmup=2, period=2}",
        "hierarchical{ {period=2}, warmup=2 }",
      } do
        local policy = ("phases{ {steps=3, policy=local_sgd}, {policy=%s} }"):format(later)
        local keys = { optimizer = ddprt.optim.sgd { lr = 0.5, momentum = 0.9 } }
        local weights = simulate.run({ policy = policy, steps = 7, keys = keys }).weights
        assert(simulate.is_shared(weights[4]), policy)
        assert(simulate.is_shared(weights[7]), policy)
      end
    end, device)
  end)

  it("count from a phase's start, with fresh state, and end it when one rank says so", function()
    process.ranks(2, function(ddprt, world)
      local simulate, rounds, shared = require "spec.policies.simulate", {}, {}
      local function hook(bucket, state)
        state.calls = (state.calls or 0) + 1
        if bucket:is_last() then table.insert(rounds, { bucket:step(), bucket:round(), state.calls }) end
        bucket:comm():allreduce(bucket:buffer(), "mean")
      end
      local function ends(run)
        return run.step == 2 and world.rank == 1
      end
      local local_sgd = ddprt.policies.local_sgd { period = 3 }
      local policy = ddprt.policies.phases { { ends = ends }, { steps = 5, policy = local_sgd }, {} }
      for step, weights in ipairs(simulate.run({ policy = policy, hook = hook, steps = 9 }).weights) do
        shared[step] = simulate.is_shared(weights)
      end
      assert.are.same({ true, true, false, false, true, false, true, true, true }, shared)
      assert.are.same({ { 1, 1, 1 }, { 2, 2, 2 }, { 5, 1, 1 }, { 8, 1, 1 }, { 9, 2, 2 } }, rounds)
    end, device)
  end)

  it("survive a gradient that is not finite, and hand no hook one", function()
    process.ranks(2, function(ddprt, world)
      local near, simulate = require("spec.support.expect").near, require "spec.policies.simulate"
      local function spoilt(at)
        return function(step, rank, index)
          return step == at and rank == 1 and index == 1 and math.huge or 2 + 2 * rank
        end
      end
      local function ends_of(case)
        local got = simulate.run(case)
        return { got.final[1], got.final[200] }
      end
      -- Rank 1 alone skips; or its first scalar's bucket is zeroed, and the correction is still made.
      near({ -2, -2 }, ends_of { policy = "local_sgd{period=2}", steps = 2, gradient = spoilt(2) }, 0)
      near({ -2, -3 }, ends_of { policy = "masked_accumulation{period=2}", steps = 2, gradient = spoilt(2) }, 0)
      local policy = "phases{ {steps=2, hook=topk}, {} }"
      near({ -4.5, -4.5 }, ends_of { policy = policy, steps = 4, gradient = spoilt(3) }, 0)
      local function overflow(bucket)
        bucket:weights():add(world.rank == 1 and math.huge or 2)
      end
      near({ 1, 1 }, ends_of { policy = "local_sgd{period=1}", steps = 1, keys = { optimizer = overflow, lr = 1 } }, 0)

      local sgd = ddprt.optim.sgd { lr = 0.5, momentum = 0.9, weight_decay = 0.1 }
      local function jitter(step, _, index)
        return index == 1 and 1 or step == 1 and 1 or -1
      end
      local keys = { optimizer = sgd }
      local got = simulate.run { policy = "freezing{period=2, threshold=1}", steps = 4, gradient = jitter, keys = keys }
      assert.is_true(got.weights[2][2] ~= 0)
      assert.are.same({ got.weights[2], got.weights[2], 0 }, { got.weights[3], got.weights[4], got.payload[4] })
    end, device)
  end)

  it("hold freezing to 24 bytes a parameter", function()
    local function peak_of(ddprt, _, check_every)
      local library, peak = require "ddprt.ffi.library", 0
      local model = ddprt.nn.module { ddprt.nn.parameter(ddprt.zeros(33000)), forward = function() end }
      local function note()
        peak = math.max(peak, tonumber(library.C.ddprt_memory_in_use()))
      end
      local draw = ddprt.generator("shared", 1)
      local trainer = ddprt.trainer {
        model = model,
        lr = 1,
        optimizer = function(bucket)
          bucket:weights():add(draw:normal(bucket:buffer()))
          collectgarbage() -- backward's, so that any garbage from here on is the policy's
        end,
        policy = check_every and ddprt.policies.freezing { period = 1, threshold = 0.5, check_every = check_every }
          or { on_gradients = function() end },
        hook = note,
      }
      for _ = 1, 12 do
        trainer:step(function()
          return model[1]:sum()
        end)
        note()
      end
      return peak / 33000
    end
    local base = process.ranks(1, peak_of, device)[1]
    for _, check_every in ipairs { 1, 3 } do
      local bytes = process.ranks(1, peak_of, devices.with(device, { argument = check_every }))[1] - base
      assert(bytes >= 17 and bytes <= 24, bytes .. " bytes a parameter")
    end
  end)
end)

describe("policies", function()
  it("issue no collective between averagings, but for one in 100 steps", function()
    process.ranks(2, function()
      local simulate = require "spec.policies.simulate"
      for _, policy in ipairs {
        "local_sgd{period=120}",
        "local_sgd{period=function(run) return run.comm.rank == 0 and 120 end}",
        "hierarchical{ {period=120} }",
        "freezing{period=120}",
        "adaptive_frequency{period=120, max_period=120}",
        "masked_accumulation{period=120}",
        "phases{ {steps=240, policy=freezing{period=120}}, {} }",
      } do
        local counts, between = simulate.run({ policy = policy, steps = 240, shapes = { { 3 } } }).collectives, {}
        for step, count in ipairs(counts) do
          if count > 0 and step % 120 ~= 0 then table.insert(between, { step, count }) end
        end
        assert.are.same({ { 100, 1 }, { 200, 1 } }, between, policy)
        assert.is_true(counts[120] > 0 and counts[240] > 0)
      end
    end)
  end)

  it("report the period, the stable ratio and the phase, and count a phase in epochs", function()
    local out = process.folder()
    local policy = "phases{ {epochs=1, policy=local_sgd{period=5}}, {policy=adaptive_frequency{period=2, target=1}} }"
    local words = { "train", "-n", 2, jobs.small(), "--steps", 36, "--out", out, "--policy", policy }
    expect.mentions(process.expect_success(process.ddprt(words)).stderr, "period 5", "phase 1")
    local lines = { unpack(jobs.metrics(out), 30) }
    assert.are.same({ 1, 2, 2, 2, 2, 2, 2 }, jobs.column(lines, "phase"))
    assert.are.same({ 5, 2, 3, 3, 3, 4, 4 }, jobs.column(lines, "period"))
    assert.is_true(lines[2].stable_ratio == 0 and lines[7].stable_ratio > 0 and lines[7].stable_ratio < 1)
  end)
end)
