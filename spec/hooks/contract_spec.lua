local devices = require "spec.support.devices"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function bucket_cases(case)
  case("tells its index, the run's position and its parameters", function(_, world, kit)
    local seen = {}
    local run = kit.run(function(bucket, state)
      assert.equal(world, bucket:comm())
      assert.equal(state, bucket:state())
      assert.is_false(bucket:is_packed())
      local gradient, weight = bucket:gradients()[1], bucket:parameters()[1]
      table.insert(seen, {
        { bucket:index(), bucket:is_last(), bucket:step(), bucket:epoch(), bucket:lr(), bucket:round() },
        { bucket:names(), bucket:buffer():shape(), gradient:shape(), weight:shape(), bucket:weights():shape() },
      })
    end, { { "first", { 2, 3 } }, { "second", { 2, 2 } }, { "third", { 1, 2 } } }, { bucket_mb = 20 / 2 ^ 20 })
    run:reduce()
    run.engine:begin_step(3, 0.25)
    run.engine:bucket_ready(2) -- out of order
    run.engine:advance()
    run.engine:bucket_ready(1)
    run.stepper:update()
    run.stepper:end_step {}
    run.stepper:flush()
    local early, late =
      { { "third", "second" }, { 6 }, { 1, 2 }, { 1, 2 }, { 6 } }, { { "first" }, { 6 }, { 2, 3 }, { 2, 3 }, { 6 } }
    assert.same({
      { { 1, false, 1, 1, 1, 1 }, early },
      { { 2, true, 1, 1, 1, 1 }, late },
      { { 1, false, 2, 3, 0.25, 2 }, early },
      { { 2, true, 2, 3, 0.25, 2 }, late },
    }, seen)
  end)

  case("has gradients that are views of its buffer, the last parameter first", function(_, _, kit)
    local flat
    local run = kit.run(function(bucket)
      for index, gradient in ipairs(bucket:gradients()) do
        gradient:fill(index)
      end
      flat = bucket:buffer():totable()
    end, { { "a", { 2 } }, { "b", {} } })
    assert.same({ a = { 2, 2 }, b = { 1 } }, (run:step()))
    assert.same({ 1, 2, 2 }, flat)
  end)

  case("keeps a state and a round for each bucket, key and channel", function(_, _, kit)
    local seen = {}
    local function count(bucket, state)
      state.calls = (state.calls or 0) + 1
      table.insert(seen, state.calls .. ":" .. bucket:round())
    end
    local run = kit.run(function(bucket)
      bucket:call("always", count)
      if bucket:round() == 2 then bucket:call(2, count) end
    end, { { "a", { 1 } }, { "b", { 1 } } }, {
      bucket_mb = 1e-6,
      policy = {
        on_gradients = function(bucket)
          bucket:reduce()
          if bucket:step() == 2 and bucket:is_last() then bucket:reduce(bucket:buffer():clone()) end
        end,
      },
    })
    run:reduce()
    run:reduce()
    assert.same({ "1:1", "1:1", "2:2", "1:1", "2:2", "1:1", "1:1" }, seen)
  end)

  case("takes a new buffer of any float dtype", function(ddprt, _, kit)
    for _, dtype in ipairs { "f32", "f16", "bf16" } do
      local run = kit.run(function(bucket)
        bucket:set_buffer(ddprt.tensor({ { 1.5 }, { -2 } }, { dtype = dtype }))
        return bucket:buffer()
      end, { { "w", { 2 } } })
      assert.same({ 1.5, -2 }, run:step().w)
      assert.same({ -1.5, 2 }, run.weights.w:totable())
    end
  end)

  case(
    "calls a hook on another buffer, on packed values, on named parameters, or in a group",
    function(ddprt, world, kit)
      local seen = {}
      local function describe(bucket)
        table.insert(seen, { bucket:names(), bucket:gradients()[1]:shape(), bucket:is_packed(), bucket:comm().size })
        bucket:buffer():fill(#seen)
      end
      local other, packed, part = ddprt.zeros(7), ddprt.zeros { 2, 2 }, ddprt.zeros(6)
      local run = kit.run(function(bucket)
        bucket:call(1, describe, { comm = world:split(world.rank) })
        bucket:call(2, describe, { buffer = other })
        bucket:call(3, describe, { buffer = packed })
        bucket:call(4, describe, { names = { "a" }, buffer = part })
        bucket:call(5, describe, { names = { "b" } })
      end, { { "a", { 2, 3 } }, { "b", { 1 } } })
      assert.same({ a = { 1, 1, 1, 1, 1, 1 }, b = { 5 } }, (run:step()))
      assert.same({
        { { "b", "a" }, { 1 }, false, 1 },
        { { "b", "a" }, { 1 }, false, 3 },
        { { "packed" }, { 4 }, true, 3 },
        { { "a" }, { 2, 3 }, false, 3 },
        { { "b" }, { 1 }, false, 3 },
      }, seen)
      assert.same({ 2, 3, 4 }, { other:min(), packed:min(), part:min() })
    end
  )

  case("hands what was sent to the nearest wrapper, and makes it only for one", function(ddprt, _, kit)
    local made, heard = 0, {}
    local function sender(bucket, state)
      state.mark = "the sender's"
      bucket:sent(function()
        made = made + 1
        return ddprt.tensor { 4, 5 }
      end)
    end
    local function listen(sent, state)
      table.insert(heard, { sent:totable(), state.mark })
    end
    local run = kit.run(function(bucket)
      bucket:call(1, sender)
      bucket:call(2, ddprt.hooks.warmup(0, sender), { on_sent = listen })
      bucket:call(3, function(inner)
        inner:call(1, sender, { buffer = ddprt.zeros(2) }) -- of other values
      end, { on_sent = listen })
    end, { { "w", { 2 } } })
    run:reduce()
    assert.same({ 1, { { { 4, 5 }, "the sender's" } } }, { made, heard })
  end)

  case("logs the last value, or the weighted mean of the step's", function(_, _, kit)
    local run = kit.run(function(bucket)
      bucket:log("last", bucket:names()[1])
      bucket:log("mean", bucket:index() * bucket:step(), bucket:buffer():numel())
      bucket:log("weightless", 0 / 0, 0)
    end, { { "a", { 3 } }, { "b", { 1 } } }, { bucket_mb = 1e-6 })
    assert.same(
      { { last = "a", mean = 1.75 }, { last = "a", mean = 3.5 } },
      { run:reduce().logged, run:reduce().logged }
    )
  end)

  case("waits for a handle that the hook returns", function(_, _, kit)
    local run = kit.run(function(bucket)
      return bucket:comm():allreduce(bucket:buffer(), "mean", { async = true })
    end, { { "w", { 50 } } })
    local results, means = run:step()
    kit.close(means.w, results.w, 1e-6)
  end)

  case("gives the same bits when ranks are late for dependent collectives", function(ddprt, world, kit)
    local function history(most_delay_ms)
      local roll = kit.dice(world.rank)
      local function dawdle()
        local deadline = ddprt.seconds() + roll(0, most_delay_ms) / 1000
        repeat
        until ddprt.seconds() >= deadline
      end
      local shapes = { { "a", { 64 } }, { "b", { 64 } }, { "c", { 64 } }, { "d", { 64 } } }
      local run = kit.run(function(bucket)
        dawdle()
        local largest = bucket:comm():allreduce(bucket:buffer():clone():abs(), "max")
        dawdle()
        bucket:comm():allreduce(bucket:buffer():div(largest), "mean"):mul(largest)
      end, shapes, { bucket_mb = 1e-4 })
      return run:history(3)
    end
    local results, means = history(0)
    kit.close(means.c[3], results.c[3], 1e-6)
    assert.same(results, (history(4)))
  end)
end

local function mistake_cases(case)
  case("refuses a hook's mistakes, and names its line", function(ddprt, _, kit)
    local function refuses(text, hook)
      local run = kit.run(hook, { { "a", { 2, 3 } }, { "b", { 1 } } })
      local passed, problem = pcall(run.reduce, run)
      assert.is_false(passed)
      assert.matches(text, problem, 1, true)
      assert.matches("contract_spec.lua:%d+: ", problem)
    end
    local function refuses_call(text, method, ...)
      local arguments = { ... }
      refuses(text, function(bucket)
        bucket[method](bucket, unpack(arguments))
      end)
    end
    local noop = ddprt.hooks.noop
    refuses_call("has 6 elements, but the bucket has 7", "set_buffer", ddprt.zeros(6))
    refuses_call("must be f32, f16 or bf16, not i32", "set_buffer", ddprt.zeros(7, { dtype = "i32" }))
    refuses_call("must be a tensor, not a table", "set_buffer", { 1 })
    refuses_call("sent: the tensor has 1 elements", "sent", ddprt.zeros(1))
    refuses_call("the key must be", "call", noop)
    refuses_call("the inner hook must be", "call", 1, "noop")
    refuses_call("did you mean 'names'", "call", 1, noop, { name = { "a" } })
    refuses_call("'c' is not in this bucket", "call", 1, noop, { names = { "c" } })
    refuses_call("listed twice", "call", 1, noop, { names = { "a", "a" } })
    refuses_call("has 7 elements, but the bucket has 6", "call", 1, noop, { names = { "a" }, buffer = ddprt.zeros(7) })
    refuses_call("comm must be a communicator", "call", 1, noop, { comm = 0 })
    refuses_call("a hook cannot call it", "reduce")
    refuses_call("'loss' is one of ddprt's own metrics", "log", "loss", 1, 1)
    refuses_call("'gradient_norm' is one of ddprt's own metrics", "log", "gradient_norm", 1)
    refuses_call("the weight must be a number of 0 or more", "log", "x", 1, -1)
    refuses_call("must be a number, not 'high'", "log", "x", "high", 1)
    refuses_call("did you mean 'buffer'", "bufer")
    refuses("with a colon", function(bucket)
      bucket.buffer()
    end)
    refuses("hand it to bucket:set_buffer", function(bucket)
      return bucket:buffer():clone()
    end)
    refuses("must not call coroutine.yield", function()
      coroutine.yield()
    end)
    refuses("weights cannot change during backward", function(bucket)
      bucket:parameters()[1]:fill(1)
    end)
    refuses("packed values, not whole parameters", function(bucket)
      bucket:call(1, bucket.parameters, { buffer = ddprt.zeros(2) })
    end)
  end)
end

devices.describe("a hook's bucket", function(device)
  together(3, device, bucket_cases)
  together(1, device, mistake_cases)
end)

describe("ranks whose hooks disagree #cpu", function()
  local SCRIPT = [[
package.path = "./?.lua;" .. package.path
local ddprt, kit = require "ddprt", require "spec.hooks.support.kit"
kit.run(function(bucket)
  if bucket:comm().rank == 0 then
    bucket:comm():allreduce(%s)
  else
    bucket:comm():allreduce(%s)
  end
end, { { "w", { 100 } } }):reduce()
]]
  for _, pair in ipairs {
    { "ddprt.zeros(100), 'sum'", "ddprt.zeros(200), 'sum'", "100 f32", "200 f32" },
    { "bucket:buffer():to 'f16', 'sum'", "bucket:buffer():to 'bf16', 'sum'", "100 f16", "100 bf16" },
    { "bucket:buffer(), 'sum'", "bucket:buffer(), 'max'", "%(sum%)", "%(max%)" },
  } do
    it(("are named, with each one's call and line: %s against %s"):format(pair[1], pair[2]), function()
      local result = process.ddprt { "run", "-n", 2, process.file("hook.lua", SCRIPT:format(pair[1], pair[2])) }
      assert.are_not.equal(0, result.code)
      assert.matches("rank 0:[^\n]*" .. pair[3] .. "[^\n]*hook.lua:5", result.stderr)
      assert.matches("rank 1:[^\n]*" .. pair[4] .. "[^\n]*hook.lua:7", result.stderr)
    end)
  end
end)
