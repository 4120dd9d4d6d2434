local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local FORGETFUL = 'return function(bucket) bucket:comm():allreduce(bucket:buffer():to "bf16", "mean") end'

local function train(keys, ...)
  return process.ddprt { "train", "-n", 2, jobs.small(keys), ... }
end

describe("replicas that should be equal #cpu", function()
  it("end the run with the name of a hook that leaves them different", function()
    local file = process.file("forgetful.lua", FORGETFUL)
    expect.failure(
      train(nil, "--hook", file),
      "in step 1 the hook at ",
      "forgetful.lua:1 left the ranks with different"
    )
    expect.failure(train(nil, "--hook", file, "--policy", "local_sgd{period=5}"), "in step 5 the hook at ")
    local later = ("phases{ {steps=3, policy=local_sgd}, {hook=dofile %q} }"):format(file)
    expect.failure(train(nil, "--policy", later), "in step 4 the hook at ")
  end)

  it("are compared every 100 steps, and at the end before any averaging", function()
    local once = [[hook = function(bucket)
      if bucket:step() ~= 7 then bucket:comm():allreduce(bucket:buffer(), "mean") end end]]
    local hook = ("job.lua:%d left them different gradients"):format(jobs.KEYS_LINE)
    expect.failure(train(once, "--steps", 150), "after step 100 the ranks' weights differ in bucket 1", hook)
    expect.failure(train(once), "after step 12 the ranks' weights differ", hook)
    expect.failure(train(once, "--policy", "phases{ {steps=9}, {} }"), "after step 9 the ranks' weights differ", hook)
  end)

  it("may differ under a hook that declares so, inside any wrapper, or by a policy's own doing", function()
    local declared =
      "ddprt.hook { name = 'apart', replicas_differ = true, make = function() return function() end end }"
    for _, keys in ipairs {
      "hook = ddprt.hooks.noop",
      "hook = " .. declared,
      ("hook = ddprt.hooks.warmup(2, ddprt.hooks.per_parameter { { 'bias', %s } })"):format(declared),
      "hook = function(bucket) bucket:call('inner', ddprt.hooks.noop) end",
      "policy = { on_gradients = function(bucket) bucket:reduce():add(bucket:comm().rank / 100) end }",
      "policy = { on_weights = function(bucket) bucket:weights():add(bucket:comm().rank / 100) end }",
    } do
      process.expect_success(train(keys))
    end
  end)

  it("refuse a hook that is never called", function()
    local own = "{ on_gradients = function(bucket) bucket:comm():allreduce(bucket:buffer(), 'mean') end }"
    expect.failure(train(nil, "--hook", "topk", "--policy", own), "--hook was never called in 12 steps")
    expect.failure(train("hook = ddprt.hooks.topk, policy = " .. own), "the job's hook was never called")
    process.expect_success(train("hook = ddprt.hooks.topk", "--policy", own))
  end)
end)

local function cases(case)
  case("are told apart by a digest, whatever their symmetry", function(ddprt, world)
    local differences = require("ddprt.sync.agreement").differences
    local function of(first, others)
      return ddprt.tensor(world.rank == 0 and first or others)
    end
    local tensors = { of({ 1, 2, 3 }, { 3, 2, 1 }), of({ 1, -1 }, { -1, 1 }), of({ 1e30, 1 }, { 1e30, 2 }) }
    tensors[4] = of({ 5, 0 / 0 }, { 5, 0 / 0 })
    assert.are.same({ true, true, true, false }, differences(world, tensors, "a spec"))
  end)

  case(
    "get the mean of the optimizer's state at a switch, though a rank has skipped all its steps",
    function(ddprt, world)
      local simulate, near = require "spec.policies.simulate", require("spec.support.expect").near
      local function gradient(step, rank)
        return step > 2 and 0 or rank == 0 and math.huge or 4
      end
      local case_of =
        { steps = 3, shapes = { { 2 } }, gradient = gradient, policy = "phases{ {steps=2, policy=local_sgd}, {} }" }
      -- The others' velocities are 4 and then 6, and step 3 takes half of their mean.
      case_of.keys = { optimizer = ddprt.optim.sgd { lr = 1, momentum = 0.5 } }
      local share = (world.size - 1) / world.size
      near({ -13 * share, -13 * share }, simulate.run(case_of).final, 1e-5)
      case_of.keys, case_of.steps, case_of.finish = { optimizer = ddprt.optim.adam { lr = 1 } }, 6, false
      assert.is_true(simulate.is_shared(simulate.run(case_of).final))
    end
  )

  case("keep the shards of a user's optimizer across a switch", function(ddprt, world)
    local simulate = require "spec.policies.simulate"
    local function sharded(bucket, state)
      local own = bucket:buffer():narrow(1, world.rank, 1)
      state.velocity = (state.velocity or ddprt.zeros(1)):mul(0.5):add(own)
      for index, velocity in ipairs(bucket:comm():allgather(state.velocity)) do
        bucket:weights():narrow(1, index - 1, 1):sub(velocity)
      end
    end
    local function final(policy)
      local keys = { optimizer = sharded, lr = 1 }
      return simulate.run({ steps = 4, shapes = { { world.size } }, policy = policy, keys = keys }).final
    end
    assert.are.same(final "every_step", final "phases{ {steps=2}, {} }")
  end)

  case("share what was deferred for a parameter that one of them left unused", function(ddprt, world)
    local nn, policies = ddprt.nn, ddprt.policies
    local model = nn.module { a = nn.parameter(ddprt.zeros(4)), b = nn.parameter(ddprt.zeros(4)), forward = print }
    local lossy = { steps = 2, hook = ddprt.hooks.topk { ratio = 0.2 } }
    local policy = policies.phases { lossy, { steps = 2, policy = policies.local_sgd { period = 2 } }, {} }
    local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, policy = policy }
    for step = 1, 6 do
      trainer:step(function()
        return model.a:sum() + (world.rank == 1 and (step == 3 or step == 4) and 0 or model.b:sum())
      end)
    end
    local wanted = -6 + 2 / world.size
    require("spec.support.expect").near({ wanted, wanted, wanted, wanted }, model.b:tensor():totable(), 1e-5)
  end)

  case("make no switch after the last step, unless the run goes on after all", function()
    local simulate = require "spec.policies.simulate"
    local phased = "phases{ {policy=local_sgd{period=2}, ends=function(run) return run.step == 4 end}, {} }"
    local function final(policy, steps, planned)
      local run =
        { policy = policy, hook = "topk{ratio=0.25}", steps = steps, keys = { steps = planned }, finish = true }
      return simulate.run(run).final
    end
    assert.are.same(final("local_sgd{period=2}", 4, 4), final(phased, 4, 4))
    assert.are.same(final(phased, 6, 6), final(phased, 6, 4))
  end)

  case("are averaged after a user's on_finish", function()
    local simulate = require "spec.policies.simulate"
    local function nothing() end
    local got = simulate.run { steps = 3, finish = true, policy = { on_gradients = nothing, on_finish = nothing } }
    require("spec.support.expect").near(simulate.exact(3, 200), got.final, 1e-4)
  end)

  case("end with an ordinary round, which sends no residual", function(_, world)
    local reference, simulate = require "spec.policies.reference", require "spec.policies.simulate"
    local function gradient(step, rank, index) -- no change is zero, so nothing freezes
      return 20 + simulate.drifting(0)(step, rank, index)
    end
    -- One more step of no gradient would bring the round that the run's end makes.
    local function padded(step, rank, index)
      return step <= 5 and gradient(step, rank, index) or 0
    end
    local setup = { steps = 6, ranks = world.size, count = 200, lr = simulate.LR, gradient = padded }
    for _, policy in ipairs {
      "local_sgd{period=3}",
      "local_sgd{period=3, outer={}}",
      "freezing{period=3, check_every=9}",
      "hierarchical{ {period=3} }",
      "phases{ {policy=local_sgd{period=3}} }",
    } do
      local outer = policy:find "outer" and { lr = 0.7, momentum = 0.9 }
      local wanted = reference.periodic(setup, { period = 3, outer = outer }, reference.topk(setup, 0.125))
      for _, steps in ipairs { 5, 6 } do
        local run = { policy = policy, hook = "topk{ratio=0.125}", steps = steps, gradient = padded, finish = true }
        run.shapes = { { 200 } }
        local got = simulate.run(run)
        require("spec.support.expect").near(wanted[6][1], got.final, 1e-3, policy)
        assert.are.equal(2 * 25 * 8, got.summary.payload_bytes, policy)
      end
    end
    local run = { policy = "masked_accumulation{period=6}", hook = "topk{ratio=0.125}", steps = 5, finish = true }
    run.gradient, run.shapes = padded, { { 200 } }
    local wanted = reference.periodic(setup, { period = 6 }, reference.topk(setup, 0.125))
    require("spec.support.expect").near(wanted[6][1], simulate.run(run).final, 1e-3)
  end)
end

devices.describe("replicas", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 2, 3 } or { 2 }) do
    together(ranks, device, cases)
  end
end)
