local devices = require "spec.support.devices"
local process = require "spec.support.process"

devices.describe("bucket:reduce", function(device)
  it("packs the selected scalars and the residuals of nested hooks, and keeps channels apart", function()
    process.ranks(2, function(ddprt, world)
      local seen = {}
      local function inner(bucket, state) -- sends half, and owes the rest
        state.residual = (state.residual or ddprt.zeros_like(bucket:buffer())):add(bucket:buffer()):div(2)
        table.insert(seen, { bucket:round(), state.residual:numel() })
        bucket:comm():allreduce(bucket:buffer():copy(state.residual), "sum")
      end
      local function outer(bucket)
        bucket:call("inner", inner, { names = bucket:names() })
      end
      local case = { steps = 0, shapes = { { 4 } }, hook = outer }
      local bucket = require("spec.policies.simulate").run(case).trainer.run.buckets[1]
      local function reduce(values, truths, options)
        options = options or {}
        options.mask = truths and ddprt.tensor(truths, { dtype = "u8" })
        return bucket:reduce(ddprt.tensor(values), options):totable()
      end
      assert.are.same({ 8, 5, 16, 5 }, reduce({ 8, 5, 16, 5 }, { 1, 0, 1 + world.rank, 0 }))
      assert.are.same({ 4, 8 }, reduce({ 4, 0 }, { 0, 1, 1, 0 }))
      assert.are.same({ 1, 2, 3, 4 }, reduce({ 1, 2, 3, 4 }, { 0, 0, 0, 0 }))
      assert.are.same({ 4, 2, 4, 2 }, reduce { 0, 0, 0, 2 })
      local alone = { channel = "other", comm = world:split(world.rank) }
      assert.are.same({ 1, 1, 1, 1 }, reduce({ 2, 2, 2, 2 }, nil, alone))
      assert.are.same({ { 1, 2 }, { 2, 2 }, { 3, 4 }, { 1, 4 } }, seen)
      assert.are.same({ 2, 1, 2, 1 }, bucket:take_residual("deltas"):totable())
      assert.are.same({ 0, 0, 0, 0 }, bucket:take_residual("deltas"):totable())
      assert.is_nil(bucket:take_residual "gradients")
    end, device)
  end)

  it("lets per_parameter pick by each selected scalar's parameter, and keeps every residual in its place", function()
    process.ranks(2, function(ddprt)
      local hooks, simulate, seen = ddprt.hooks, require "spec.policies.simulate", nil
      local function half(bucket)
        table.insert(seen, { bucket:sources(), bucket:names(), bucket:buffer():numel() })
        bucket:sent(bucket:buffer():div(2))
      end
      local function rules(hook)
        return hooks.per_parameter { { "[03]", hook } }
      end
      for _, hook in ipairs {
        rules(hooks.error_feedback(half)),
        hooks.error_feedback(rules(half)),
        hooks.per_parameter { { "[023]", rules(hooks.error_feedback(half)) } },
      } do
        local case = { steps = 0, shapes = { { 2 }, { 0 }, { 2 }, { 2 } }, hook = hook, keys = { bucket_mb = 1 } }
        local bucket = simulate.run(case).trainer.run.buckets[1]
        local function reduce(values, truths)
          return bucket:reduce(ddprt.tensor(values), { mask = ddprt.tensor(truths, { dtype = "u8" }) }):totable()
        end
        seen = {}
        assert.are.same({ 4, 6, 8 }, reduce({ 8, 6, 16 }, { 1, 0, 0, 1, 0, 1 }))
        assert.are.same({ 3, 5 }, reduce({ 3, 5 }, { 0, 0, 1, 1, 0, 0 }))
        assert.are.same({ 1, 2, 6 }, reduce({ 2, 4, 4 }, { 0, 1, 0, 0, 1, 1 }))
        assert.are.same({ 2, 0.5, 7, 7, 1, 3 }, reduce({ 0, 0, 7, 7, 0, 0 }, { 1, 1, 1, 1, 1, 1 }))
        assert.are.same({ 2, 0.5, 0, 0, 1, 3 }, bucket:take_residual("deltas"):totable())
        for index, count in ipairs { 2, 3, 4 } do
          assert.are.same({ { "3", "0" }, { "packed" }, count }, seen[index])
        end
      end
    end, device)
  end)

  it("gives the same bits with async, in an order that delays do not change", function()
    process.ranks(3, function(ddprt, world)
      local simulate = require "spec.policies.simulate"
      math.randomseed(world.rank)
      local function two_stages(bucket)
        local largest = bucket:comm():allreduce(bucket:buffer():clone():abs(), "max"):add(1)
        if math.random() < 0.2 then os.execute "sleep 0.002" end
        bucket:comm():allreduce(bucket:buffer():div(largest), "mean")
      end
      local function stale(async) -- applies each average two steps late
        return {
          on_gradients = function(bucket)
            local kept, gradient = bucket:state(), bucket:buffer()
            local slot, mask = bucket:step() % 2, ddprt.zeros_like(gradient, { dtype = "u8" }):fill(1)
            mask:narrow(1, bucket:step(), 3):fill(0)
            local earlier = kept[slot] and (async and kept[slot]:wait() or kept[slot])
            kept[slot] = bucket:reduce(gradient:clone(), { async = async, mask = mask, channel = slot })
            mask:fill(0)
            gradient:copy(earlier or 0)
          end,
        }
      end
      local function within_step(bucket)
        bucket:reduce { async = true }
      end
      for _, hook in ipairs { two_stages, "powersgd", "topk{ratio=0.25}" } do
        local function weights(policy, measure_error)
          local keys = { measure_error = measure_error }
          return simulate.run({ policy = policy, hook = hook, steps = 6, finish = true, keys = keys }).weights
        end
        local wanted = weights(stale(false))
        assert.is_true(ddprt.tensor(wanted[6]):norm() > 1)
        assert.are.same(wanted, weights(stale(true), 3))
        assert.are.same(weights {}, weights { on_gradients = within_step })
      end
    end, device)
  end)

  it("measures the error of a hook that the policy gives", function()
    process.ranks(2, function()
      local function halve(bucket)
        bucket:comm():allreduce(bucket:buffer(), "mean"):div(2)
      end
      local policy = {
        on_gradients = function(bucket)
          bucket:reduce { hook = halve }
        end,
      }
      local case = { policy = policy, steps = 2, finish = true, keys = { measure_error = 1 } }
      assert.are.equal(0.5, require("spec.policies.simulate").run(case).summary.compression_error)
    end, device)
  end)
end)

describe("an asynchronous reduction", function()
  --- Rank 1 starts it only once rank 0 is three steps further on, so anything that waited for it would hang.
  it("lets later steps run before the other rank has joined it", function()
    local results = process.ranks(2, function(ddprt, world, path)
      local policy = {}
      function policy.on_gradients(bucket, state)
        while world.rank == 1 and not io.open(path) do
          os.execute "sleep 0.01"
        end
        if bucket:step() > 1 then return end
        local mask = ddprt.tensor({ 1, 0, 1 }, { dtype = "u8" })
        state.handle = bucket:reduce(ddprt.zeros(3):fill(2 * world.rank), { async = true, mask = mask })
      end
      function policy.on_step(run, state)
        if run.step < 4 then return end
        if world.rank == 0 then io.open(path, "w"):close() end
        run.buckets[1]:weights():copy(state.handle:wait())
      end
      return require("spec.policies.simulate").run({ policy = policy, steps = 4, shapes = { { 3 } } }).final
    end, { argument = process.folder() .. "/ahead", flags = { "--timeout", 20 } })
    assert.are.same({ { 1, 0, 1 }, { 1, 2, 1 } }, results)
  end)
end)
