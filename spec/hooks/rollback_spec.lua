local devices = require "spec.support.devices"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function cases(case)
  case("leaves no trace in any hook, whichever step, bucket and rank was bad", function(_, world)
    local skips = require "spec.hooks.support.skips"
    for index, hook in ipairs {
      "topk{ratio=0.1}",
      "sign",
      "demo{k=2}",
      "sparseloco{k=5}",
      "powersgd{rank=2}",
      "batched_powersgd{rank=2, warmup=1}",
      "fp16(powersgd)",
      "error_feedback(quantize{bits=2, stochastic=true})",
      "warmup(2, per_parameter{ {'^[ab]', topk}, {'.', sign} })",
      "examples/hooks/random_k.lua",
      "examples/hooks/powersgd.lua",
      "examples/hooks/accordion.lua",
      "quantized_allreduce{error_feedback=true}",
    } do
      -- A generator follows the step in which it is made, so such a hook's first step is never the bad one.
      local first = (hook:find "random" or hook:find "stochastic") and 2 or 1
      skips.expect_no_trace(
        hook,
        { [first] = { "a", index % world.size }, [4] = { "c", 0 }, [5] = { "b", world.size - 1 } }
      )
    end
  end)

  case("leaves none in a user's upvalues, objects and closed tensors", function(ddprt, world)
    local skips = require "spec.hooks.support.skips"
    skips.expect_no_trace(function()
      local Counter = { total = 0 }
      Counter.__index = Counter
      function Counter:next()
        self.count, Counter.total = self.count + 1, Counter.total + 2
        return self.count + Counter.total
      end
      local calls, cache, counter = 0, { of = {} }, setmetatable({ count = 0 }, Counter)
      math.randomseed(5)
      return function(bucket, state)
        local g, index = bucket:buffer(), bucket:index()
        calls, cache.of[index] = calls + 1, cache.of[index] or ddprt.zeros_like(g)
        cache.of[index]:narrow(1, 1, 3):mul(0.5)
        local new = (state.last or cache.of[index]):clone():add(g)
        if state.last then state.last:close() end
        state.last, state[calls] = new, true
        g:add(cache.of[index]:add(g)):add(new, 1 / calls):add(counter:next() + bucket:round() + math.random())
        bucket:comm():allreduce(g, "mean")
      end
    end, { [1] = { "b", 0 }, [4] = { "c", world.size - 1 } })
  end)

  case("leaves none where the hook only sends and receives, or the last bucket sends nothing", function(ddprt, world)
    local skips = require "spec.hooks.support.skips"
    skips.expect_no_trace(function()
      return function(bucket)
        local comm, owed = bucket:comm(), bucket:residual():mul(0.5):add(bucket:buffer())
        if bucket:is_last() then return bucket:buffer():fill(1) end
        local all = { [comm.rank] = owed }
        for shift = 1, comm.size - 1 do
          local from = (comm.rank - shift) % comm.size
          all[from] = comm:sendrecv(owed, (comm.rank + shift) % comm.size, ddprt.zeros_like(owed), from)
        end
        bucket:buffer():fill(0)
        for rank = 0, comm.size - 1 do
          bucket:buffer():add(all[rank])
        end
      end
    end, { [2] = { "a", world.size - 1 }, [3] = { "c", 0 } })
  end)

  case("leaves none in on_gradients, under a mask, or in an asynchronous reduction", function(ddprt, world)
    local skips = require "spec.hooks.support.skips"
    for _, is_async in ipairs { false, true } do
      skips.expect_no_trace("topk{ratio=0.25}", { [1] = { "c", 0 }, [3] = { "a", world.size - 1 } }, function()
        return {
          on_gradients = function(bucket, state)
            local g, kept = bucket:buffer(), bucket:state()
            state.calls, kept.momentum = (state.calls or 0) + 1, kept.momentum or ddprt.zeros_like(g)
            local mask = ddprt.zeros_like(g, { dtype = "u8" }):fill(1)
            mask:narrow(1, state.calls % 5, 2):fill(0)
            g:copy(kept.momentum:mul(0.5):add(g)):where(mask, 0)
            bucket:defer(ddprt.zeros_like(g):fill(state.calls))
            bucket:reduce { mask = mask, async = is_async }
          end,
        }
      end)
    end
  end)

  case("leaves none where a policy applies the last step's gradients", function(ddprt, world)
    local bad = { [2] = { "a", world.size - 1 }, [4] = { "c", 0 } }
    require("spec.hooks.support.skips").expect_no_trace("topk{ratio=0.25}", bad, function()
      return {
        on_gradients = function(bucket)
          local kept = bucket:state()
          local last = kept.handle and kept.handle:wait() or ddprt.zeros_like(bucket:buffer())
          kept.handle = bucket:reduce(bucket:buffer():clone(), { async = true, channel = "stale" })
          bucket:set_buffer(last)
          last:close()
        end,
      }
    end)
  end)

  case("still runs on_weights and on_step, and advances the clock", function(_, world)
    local skips, seen = require "spec.hooks.support.skips", {}
    local policy = {
      on_weights = function(bucket, state)
        state.weights = (state.weights or 0) + (bucket:is_last() and 1 or 0)
      end,
      on_step = function(run, state)
        table.insert(seen, { run.step, run.skipped, state.weights })
      end,
    }
    skips.train("topk", policy, { [2] = { "b", world.size - 1 } }, 2)
    assert.are.same({ { 1, false, 1 }, { 2, true, 2 }, { 3, false, 3 } }, seen)
  end)

  case("keeps no copy for a hook that declines it, inside a wrapper too", function(ddprt, _, kit)
    local C, peaks, rounds = require("ddprt.ffi.library").C, {}, {}
    for index, has_rollback in ipairs { true, false } do
      local declared = ddprt.hook {
        name = "summing",
        rollback = has_rollback,
        make = function()
          return function(bucket)
            local before = C.ddprt_memory_in_use()
            bucket:buffer():copy(bucket:residual():add(1))
            peaks[index] = tonumber(C.ddprt_memory_in_use() - before) / (4 * 2 ^ 16)
            bucket:comm():allreduce(bucket:buffer(), "mean")
          end
        end,
      }
      local run = kit.run(ddprt.hooks.warmup(0, declared), { { "w", { 2 ^ 16 } } })
      run:reduce()
      run.views.w:fill(math.huge)
      run:reduce()
      collectgarbage()
      collectgarbage "stop"
      run:reduce()
      collectgarbage "restart"
      rounds[index] = run.views.w:max()
    end
    assert.are.same({ { 1, 0 }, { 2, 3 } }, { peaks, rounds })
  end)

  case("is made of a finite gradient that overflows on its way, under any policy", function(ddprt, world, kit)
    local function doubling(bucket)
      bucket:comm():allreduce(bucket:buffer():mul(2), "mean")
    end
    local own = {
      on_gradients = function(bucket)
        bucket:reduce()
      end,
    }
    local hooks = ddprt.hooks
    local overflowing = { doubling, hooks.topk { ratio = 0.25 }, hooks.sign, world.size > 1 and hooks.bf16 or nil }
    for index, hook in ipairs(overflowing) do
      for _, policy in ipairs { {}, { on_step = function() end }, own } do
        local run, skips = kit.run(hook, { { "w", { 4 } } }, { policy = policy, optimizer = function() end }), 0
        for _ = 1, 2 do -- in the second step the residual is added
          run.views.w:copy(ddprt.tensor { 3.4e38, -3.4e38, 3.4e38, 1 })
          skips = skips + run:reduce().skips
          assert(run.views.w:norm(math.huge) < math.huge, "hook " .. index)
        end
        assert(skips > 0, "hook " .. index)
      end
    end
  end)

  case("puts back the model's buffers, where ranks train apart too", function(ddprt, world)
    local nn = ddprt.nn
    for _, policy in ipairs { {}, ddprt.policies.local_sgd() } do
      local model = nn.batch_norm1d(2)
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0.1 }, policy = policy }
      for _, corner in ipairs { 3, world.rank == 0 and math.huge or 3 } do
        trainer:step(function()
          return (model(ddprt.tensor { { 1, 2 }, { corner, 6 } }) ^ 3):mean()
        end)
      end
      local share = trainer.run.skipped and 0.1 or 0.19
      assert.are.equal(world.rank == 0 or not policy.on_start, trainer.run.skipped)
      require("spec.support.expect").near({ 2 * share, 4 * share }, model.running_mean:tensor():totable(), 1e-6)
    end
  end)
end

devices.describe("a skipped step", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 2, 3 } or { 2 }) do
    together(ranks, device, cases)
  end
end)

describe("a skipped step #cpu", function()
  it("says once that a long table which a hook reaches costs time", function()
    local source = "local long = {} for i = 1, 10001 do long[i] = i end return function() return #long end"
    local function warnings(flag)
      local result = process.expect_success(process.ddprt { "train", jobs.small(), "--hook", flag })
      return select(2, result.stderr:gsub("can reach a table of 10001 entries", ""))
    end
    assert.are.same({ 0, 1 }, { warnings "allreduce", warnings(process.file("long.lua", source)) })
  end)

  together(2, devices.cpu, function(case)
    case("undoes writes through a pointer that a hook took earlier", function(ddprt)
      require("spec.hooks.support.skips").expect_no_trace(function()
        local counts = ddprt.zeros(1)
        local address = counts:pointer()
        return function(bucket)
          address[0] = address[0] + 1
          bucket:comm():allreduce(bucket:buffer():mul(counts), "mean")
        end
      end, { [2] = { "a", 1 } })
    end)

    case("undoes a change of the script's globals", function()
      local hook = require("spec.support.process").file(
        "counting.lua",
        [[calls, seen = 0, { last = 0 }
        return function(bucket)
          calls, seen.last = calls + 1, seen.last + calls
          bucket:comm():allreduce(bucket:buffer():add(seen.last / 10), "mean")
        end]]
      )
      require("spec.hooks.support.skips").expect_no_trace(hook, { [2] = { "a", 1 } })
    end)

    case("leaves the state of a rank that skips alone, so that its policy keeps in step", function(_, world)
      local counted
      local policy = {
        on_gradients = function(bucket, state)
          if bucket:is_last() then state.steps = (state.steps or 0) + 1 end
        end,
        on_step = function(_, state)
          counted = state.steps
        end,
      }
      local _, skipped = require("spec.hooks.support.skips").train("allreduce", policy, { [2] = { "a", 1 } }, 3)
      assert.are.same({ 4, world.rank }, { counted, skipped })
    end)
  end)
end)
