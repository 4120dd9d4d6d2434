local devices = require "spec.support.devices"
local process = require "spec.support.process"

--- Trains four layers, each in a bucket. For every hook call it returns the emulation's counts, and the number of the
--- last work of each stream that the hook's stream was ordered after, at its first kernel and at its end.
local function trace_hooks(ddprt, _, argument)
  local ffi, task, nn = require "ffi", require "ddprt.ffi.task", ddprt.nn
  ffi.cdef "int ddprt_emulation_count(const char *name); double ddprt_emulation_followed(int later, int earlier);"
  local emulation, BACKWARD, TRANSFERS = ffi.load(argument.library), 0, 3
  local count, followed = emulation.ddprt_emulation_count, emulation.ddprt_emulation_followed
  local steps = {}
  local inner = argument.file and dofile(argument.file) or ddprt.hooks[argument.hook]()
  local shared = ddprt.zeros(1)
  local log = ffi.new "double[40][5][8]" -- a skipped step would undo tables, and so the engine would wait at once
  local function hook(bucket, state)
    local own, row = task.current.hook_stream, log[bucket:step()][bucket:index()]
    if argument.shares then bucket:buffer():add(shared:add(1), 1e-3) end
    row[0], row[1] = followed(own, BACKWARD), followed(own, TRANSFERS)
    inner(bucket, state)
    row[2], row[3] = followed(TRANSFERS, TRANSFERS), followed(BACKWARD, TRANSFERS)
  end
  local layers, inputs = {}, ddprt.generator("per_rank", 1):normal(ddprt.zeros { 64, 32 })
  for index = 1, 4 do
    layers[index] = nn.linear(32, 32)
  end
  local model = nn.sequential(layers)
  local trainer =
    ddprt.trainer { model = model, optimizer = ddprt.optim.adam(), hook = hook, bucket_mb = 0.004, clip_norm = 1 }
  local engine, ready = trainer._stepper.engine, {}
  function engine:bucket_ready(index, scale)
    ready[index], ready.waits = followed(BACKWARD, BACKWARD), index == 1 and count "host_waits" or ready.waits
    getmetatable(self).bucket_ready(self, index, scale)
  end
  function engine:after_update()
    getmetatable(self).after_update(self)
    ready.waits = count "host_waits" - ready.waits
  end
  -- The hooks fall as far behind backward as they can.
  function engine.advance() end
  for step = 1, argument.steps do
    local batch, labels = inputs:narrow(1, step, 8), ddprt.tensor({ 1, 2, 3, 4, 5, 6, 7, step }, { dtype = "i32" })
    trainer:step(function()
      return nn.cross_entropy(model(batch), labels)
    end)
    labels:close()
    steps[step] = { waits = ready.waits, mallocs = count "mallocs" }
    for index = 1, #engine.tensors do
      local row = log[step][index]
      steps[step][index] =
        { ready = ready[index], backward = row[0], transfer = row[1], own_transfer = row[2], backward_follows = row[3] }
    end
  end
  return steps
end

local function steps_of(argument)
  argument.library, argument.steps = process.build .. "/emulated/libcuda_emulation.so", argument.steps or 4
  return process.ranks(2, trace_hooks, devices.with(devices.emulated, { argument = argument }))[1]
end

local function expect_overlap(step)
  assert.are.equal(4, #step)
  for index, bucket in ipairs(step) do
    assert.are.equal(bucket.ready, bucket.backward, "it follows backward up to its own bucket, and no further")
    assert.is_true(bucket.backward_follows < step[1].own_transfer, "backward follows no transfer of its step")
    if index > 1 then
      assert.is_true(bucket.ready > step[index - 1].ready)
      assert.is_true(bucket.transfer < step[index - 1].own_transfer, "it starts beside the transfer before it")
    end
  end
end

describe("the hooks' streams on emulated CUDA #emulated", function()
  for _, name in ipairs { "powersgd", "topk" } do
    it(("overlap %s with backward and with the last transfer, and the host does not wait"):format(name), function()
      local step = steps_of({ hook = name })[4]
      expect_overlap(step)
      assert.are.equal(0, step.waits)
    end)
  end

  it("overlap a hook that reads numbers back, whose changing sizes need no new memory", function()
    local steps = steps_of { file = process.root .. "/examples/hooks/threshold.lua", steps = 16 }
    assert.is_true(steps[16].waits >= 4)
    expect_overlap(steps[16])
    assert.are.equal(steps[4].mallocs, steps[16].mallocs)
  end)

  it("carry the flag of a bucket that has no collective in that of the next, on the other stream", function()
    local skipped = process.ranks(2, function(ddprt, world)
      local nn, found = ddprt.nn, {}
      local early, late = nn.parameter(ddprt.zeros(1)), nn.parameter(ddprt.zeros(1))
      local model = nn.module { forward = function() end, a = late, b = early }
      local function on_gradients(bucket)
        if bucket:index() == 2 then bucket:reduce() end
      end
      local policy = { on_gradients = on_gradients }
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam(), policy = policy, bucket_mb = 1e-6 }
      for step = 1, 5 do
        trainer:step(function()
          return (late + early * (step == 4 and world.rank == 1 and math.huge or 1)):sum()
        end)
        found[step] = trainer.run.skipped
      end
      return found
    end, devices.emulated)
    assert.are.same({ false, false, false, true, false }, skipped[1])
  end)

  it("keep in order the hooks that share a tensor", function()
    local step = steps_of({ hook = "allreduce", shares = true })[4]
    for index = 2, 4 do
      assert.are.equal(step[index - 1].own_transfer, step[index].transfer)
    end
  end)
end)
