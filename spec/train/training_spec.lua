local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train(device, job, ...)
  local out = process.folder()
  local summary = process.summary({ "train", job, "--out", out, ... }, device)
  return { summary = summary, out = out, losses = jobs.column(jobs.metrics(out), "loss") }
end

local function weights_of(run)
  return (jobs.read_tensors(run.out .. "/model.safetensors"))
end

devices.describe("training", function(device)
  it("on 2 and 3 ranks follows 1 rank with the same samples a step", function()
    local job = jobs.small "bucket_mb = 0.0002"
    local alone = train(device, job, "--set", "batch=24", "--steps", 30)
    assert.is_true(alone.losses[30] < 0.5 * alone.losses[1])
    for ranks = 2, 3 do
      local run = train(device, job, "-n", ranks, "--set", "batch=" .. 24 / ranks, "--steps", 30)
      -- Only the order of f32 sums differs.
      expect.near(alone.losses, run.losses, 1e-5)
      expect.near(weights_of(alone), weights_of(run), 1e-5)
      assert.are.equal(alone.summary.test_accuracy, run.summary.test_accuracy)
    end
  end)

  it("repeats bit for bit with a seed, and differs with another", function()
    local job = jobs.small "hook = ddprt.hooks.powersgd { rank = 2, warmup = 2 }"
    local function bytes(seed)
      return process.read(train(device, job, "-n", 3, "--seed", seed).out .. "/model.safetensors")
    end
    local first = bytes(5)
    assert.is_true(first == bytes(5))
    assert.is_false(first == bytes(6))
  end)

  it("follows the formulas of SGD, with momentum, Nesterov, decay and a schedule", function()
    local cases = {
      { lr = 0.5 },
      { lr = 0.1, momentum = 0.9 },
      { lr = 0.1, momentum = 0.9, nesterov = true },
      { lr = 0.1, momentum = 0.5, weight_decay = 0.3 },
    }
    local got = process.ranks(1, function(ddprt, _, all)
      local finals = {}
      for index, options in ipairs(all) do
        local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.tensor { 1, -2 }), forward = function() end }
        local trainer = ddprt.trainer {
          model = model,
          optimizer = ddprt.optim.sgd(options),
          lr = index == 1 and function(step)
            return 0.3 / step
          end or nil,
        }
        for _ = 1, 4 do
          trainer:step(function()
            return (model.w * model.w):sum()
          end)
        end
        finals[index] = model.w:tensor():totable()
      end
      return finals
    end, devices.with(device, { argument = cases }))[1]
    for index, options in ipairs(cases) do
      local w, velocity, momentum = 1, 0, options.momentum or 0
      for step = 1, 4 do
        local gradient = 2 * w + (options.weight_decay or 0) * w
        velocity = momentum * velocity + gradient
        w = w
          - (index == 1 and 0.3 / step or options.lr)
            * (options.nesterov and gradient + momentum * velocity or velocity)
      end
      expect.near({ w, -2 * w }, got[index], 1e-6)
    end
  end)

  it("starts from rank 0's weights, and counts a parameter that one rank leaves unused as zero", function()
    local results = process.ranks(3, function(ddprt, world)
      local nn, model = ddprt.nn, { forward = function() end }
      for name in pairs { all = true, one = true, none = true } do
        model[name] = nn.parameter(ddprt.tensor { 10 + world.rank })
      end
      local trainer =
        ddprt.trainer { model = nn.module(model), optimizer = ddprt.optim.sgd { lr = 1 }, bucket_mb = 1e-6 }
      for _ = 1, 2 do
        trainer:step(function()
          return world.rank == 1 and model.all + model.one * 6 or model.all * 1
        end)
      end
      return { model.all:item(), model.one:item(), model.none:item() }
    end, device)
    assert.are.same({ { 8, 6, 10 }, { 8, 6, 10 }, { 8, 6, 10 } }, results)
  end)

  it("evaluates each sample once, however the ranks divide them", function()
    local results = process.ranks(4, function(ddprt)
      local model = ddprt.nn.sequential { ddprt.nn.linear(2, 2) }
      model[1].weight:tensor():copy(ddprt.tensor { { 1, 0 }, { 0, 1 } })
      model[1].bias:tensor():fill(0)
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 } }
      local inputs = ddprt.tensor({ 1, 0 }):expand({ 10, 2 }):clone()
      local labels = ddprt.tensor({ 0, 1, 1, 1, 1, 1, 1, 1, 1, 0 }, { dtype = "i32" })
      local few = ddprt.data.dataset(inputs:narrow(1, 0, 2), labels:narrow(1, 0, 2))
      return { trainer:evaluate(ddprt.data.dataset(inputs, labels)), trainer:evaluate(few).test_accuracy }
    end, device)
    for _, result in ipairs(results) do
      expect.near({ { test_accuracy = 0.2, test_loss = math.log(1 + math.exp(1)) - 0.2 }, 0.5 }, result, 1e-6)
    end
  end)

  it("skips a step everywhere when one rank's gradient is not finite, with and without the check", function()
    for _, flags in ipairs { {}, { "--no-check" } } do
      local results = process.ranks(2, function(ddprt, world)
        local nn = ddprt.nn
        local model = nn.module { nn.parameter(ddprt.zeros(3)), nn.parameter(ddprt.zeros(3)), forward = function() end }
        local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, bucket_mb = 1e-6 }
        local skipped = {}
        for step = 1, 4 do
          local bad = world.rank == 1 and ({ [2] = 1, [3] = 2 })[step]
          trainer:step(function()
            return (model[1] * (bad == 1 and 1 / 0 or 1) + model[2] * (bad == 2 and 0 / 0 or 1)):sum()
          end)
          skipped[step] = trainer.run.skipped
        end
        return { skipped, model[1]:tensor():totable(), model[2]:tensor():totable(), trainer:finish().skipped_steps }
      end, devices.with(device, { flags = flags }))
      local wanted = { { false, true, true, false }, { -2, -2, -2 }, { -2, -2, -2 }, 2 }
      assert.are.same({ wanted, wanted }, results)
    end
  end)
end)

describe("the sampler", function()
  it("gives the ranks disjoint shares of an order that is new in each epoch", function()
    local by_rank = process.ranks(3, function(ddprt)
      local sampler, epochs = ddprt.data.sampler(50, 4), {}
      assert.are.equal(4, sampler.steps_per_epoch)
      for step = 12, 1, -1 do
        local positions, epoch = sampler:positions(step)
        epochs[epoch] = epochs[epoch] or {}
        for _, position in ipairs(positions:totable()) do
          table.insert(epochs[epoch], position)
        end
      end
      return epochs
    end)
    for epoch = 1, 3 do
      local seen, count = {}, 0
      for _, epochs in ipairs(by_rank) do
        for _, position in ipairs(epochs[epoch]) do
          assert.is_true(position >= 0 and position < 50 and not seen[position])
          seen[position], count = true, count + 1
        end
      end
      assert.are.equal(48, count)
      assert.are_not.same(by_rank[1][epoch], by_rank[1][epoch % 3 + 1])
    end
  end)
end)

describe("the main job, on Fashion-MNIST", function()
  it("learns under PowerSGD, and exports its weights as PyTorch names them #resident", function()
    local run = train(nil, "examples/mlp.lua", "-n", 2, "--steps", 150, "--hook", "powersgd{rank=2, warmup=10}")
    assert.is_true(run.summary.test_accuracy > 0.77)
    assert.are.equal(4 * (10 * 1863690 + 140 * (2 * (1808 + 2048 + 1034) + 2058)), run.summary.payload_bytes)
    assert.is_true(run.summary.peak_memory_bytes < 200e6)
    local shapes = {}
    for name, stored in pairs(weights_of(run)) do
      shapes[name] = table.concat(stored.shape, "x")
    end
    assert.are.same({
      ["1.weight"] = "1024x784",
      ["1.bias"] = "1024",
      ["3.weight"] = "1024x1024",
      ["3.bias"] = "1024",
      ["5.weight"] = "10x1024",
      ["5.bias"] = "10",
    }, shapes)
  end)
end)

describe("a long run", function()
  it("keeps its memory flat under a hook that allocates on every call #resident", function()
    local peaks = process.ranks(2, function(ddprt)
      local function resident_mb()
        return tonumber(require("spec.support.process").read("/proc/self/status"):match "VmHWM:%s*(%d+)") / 1000
      end
      local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros(20000)), forward = function() end }
      local hook = dofile "tools/benchmarks/allocating_hook.lua"
      local trainer, peaks = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, hook = hook }, {}
      for step = 1, 5000 do
        trainer:step(function()
          return model.w:sum()
        end)
        peaks[math.ceil(step / 1000)] = step % 1000 == 0 and resident_mb() or nil
      end
      return peaks
    end)[1]
    -- Kept, the temporaries of the last 4,000 steps would be 640 MB.
    assert.is_true(peaks[5] - peaks[1] < 10, table.concat(peaks, " "))
  end)

  it("stops and says so when it has diverged", function()
    local result = process.ddprt { "train", "-n", 2, jobs.small(), "--set", "lr=1e30", "--steps", 1000 }
    expect.failure(result, "ranks 0-1: the run has diverged: every step from", "lower learning rate")
    local ruined = jobs.small "steps = 1, lr = 1, optimizer = function(bucket) bucket:weights():div(0) end"
    expect.failure(process.ddprt { "train", ruined }, "the run has diverged: '0.weight' holds inf or NaN")
  end)
end)
