local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train_on_fixture(ddprt, _, given)
  local nn, schedules, finals = ddprt.nn, ddprt.schedules, {}
  local function stored(key)
    return ddprt.tensor(given.tensors[key].values):view(given.tensors[key].shape)
  end
  for _, title in ipairs(given.titles) do
    local case, model = given.cases[title], { forward = function() end }
    for _, name in ipairs { "weight", "bias", "gain" } do
      model[name] = nn.parameter(stored("first/" .. name))
    end
    local lr = case.options.lr or 0
    case.options.sharded = given.sharded
    local trainer = ddprt.trainer {
      model = nn.module(model),
      optimizer = ddprt.optim[case.optimizer](case.options),
      lr = ({
        steps = schedules.steps { lr = lr, factor = 0.5, fractions = { 0.25, 0.75 } },
        cosine = schedules.cosine { lr = lr, to = 0.01 },
        warmup = schedules.warmup(4, lr),
      })[case.schedule],
      steps = 12,
      clip_norm = case.clip_norm,
      bucket_mb = case.clip_norm and 1e-6,
    }
    for step = 1, 12 do
      trainer:step(function()
        local loss = 0
        for _, name in ipairs { "weight", "bias", "gain" } do
          loss = (model[name] * stored("gradients/" .. name):narrow(1, step - 1, 1):view(model[name]:shape())):sum()
            + loss
        end
        return loss
      end)
    end
    for _, parameter in ipairs(nn.parameters(model)) do
      finals[title .. "/" .. parameter.name] = parameter.tensor:view(-1):totable()
    end
  end
  return finals
end

local function expect_pytorchs_weights(ranks, sharded, options)
  local tensors, metadata = jobs.read_tensors "spec/fixtures/optimizers.safetensors"
  local given = { tensors = tensors, cases = dkjson.decode(metadata.cases), titles = {}, sharded = sharded }
  for title in pairs(given.cases) do
    table.insert(given.titles, title)
  end
  assert.are.equal(7, #given.titles)
  for _, finals in ipairs(process.ranks(ranks, train_on_fixture, devices.with(options, { argument = given }))) do
    for _, title in ipairs(given.titles) do
      for _, name in ipairs { "/weight", "/bias", "/gain" } do
        -- 12 roundings of weights up to about 5
        expect.near(tensors[title .. name].values, finals[title .. name], 1e-5, title .. name)
      end
    end
  end
end

local function shard_every_way(ddprt, world, is_thorough)
  local nn, hooks = ddprt.nn, ddprt.hooks
  local function weights_after(name, options, hook)
    local model = nn.sequential { nn.linear(9, 31), nn.relu(), nn.linear(31, 2) }
    local trainer = ddprt.trainer {
      model = model,
      optimizer = ddprt.optim[name](options),
      hook = hook,
      clip_norm = 0.5,
      bucket_of = function(parameter)
        return parameter == "2.bias" and "fewer than the ranks" or "the rest"
      end,
    }
    local draw = ddprt.generator("per_rank", 3)
    for step = 1, 4 do
      trainer:step(function()
        local output = model(draw:normal(ddprt.zeros { 4, 9 }))
        return (output * output):mean() * (step == 2 and world.rank == 1 and math.huge or 1)
      end)
    end
    local weights = {}
    for index, parameter in ipairs(nn.parameters(model)) do
      weights[index] = parameter.tensor:totable()
    end
    return weights, trainer._stepper.optimizer.buckets[2]:state()
  end
  local all = { hooks.powersgd { rank = 1, warmup = 1 } }
  if is_thorough then
    all =
      { all[1], hooks.allreduce, hooks.fp16, hooks.bf16, hooks.batched_powersgd { warmup = 1 }, hooks.topk, hooks.sign }
    table.insert(all, hooks.quantize)
  end
  local held
  for _, hook in ipairs(all) do
    for _, name in ipairs { "sgd", "adam", "adamw" } do
      local options = { lr = 0.05, weight_decay = 0.1, no_decay = "bias", momentum = name == "sgd" and 0.9 or nil }
      local whole = weights_after(name, options, hook)
      options.sharded = true
      local sharded, state = weights_after(name, options, hook)
      assert.are.same(whole, sharded)
      assert.are.equal(name ~= "sgd" and 3 or nil, state.steps)
      held = (state.square or state.velocity):shards()[1].tensor:numel()
    end
  end
  return held
end

devices.describe("the optimizers", function(device)
  it("follow PyTorch's, with its schedules and clipping", function()
    expect_pytorchs_weights(1, false, device)
  end)

  it("give the same bits when sharded, with every hook, and keep a third of the state on each of 3 ranks", function()
    local held = process.ranks(3, shard_every_way, devices.with(device, { argument = device == devices.cpu }))
    assert.are.same({ 124, 124, 124 }, held)
  end)
end)

describe("the optimizers", function()
  it("follow PyTorch's when sharded, and on the scalar path", function()
    expect_pytorchs_weights(2, true, { env = { DDPRT_CPU_PATH = "scalar" } })
  end)

  it("share a large bucket among threads", function()
    local range = process.ranks(1, function(ddprt)
      local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros(70001)), forward = function() end }
      ddprt.trainer({ model = model, optimizer = ddprt.optim.adam }):step(function()
        return model.w:sum()
      end)
      return { model.w:tensor():min(), model.w:tensor():max() }
    end, { flags = { "--threads", 2 } })[1]
    expect.near({ -0.001, -0.001 }, range, 1e-9)
  end)

  it("refuse to be sharded where the ranks' gradients differ", function()
    local job = jobs.small "optimizer = ddprt.optim.adam { sharded = true }"
    local start = ("job.lua:%d: a sharded optimizer needs the same gradients on every rank"):format(jobs.KEYS_LINE)
    local apart = process.ddprt { "train", "-n", 2, job, "--policy", "local_sgd{warmup=3}" }
    expect.failure(apart, start, "in step 4 the policy did not average them")
    expect.failure(process.ddprt { "train", "-n", 2, job, "--hook", "noop" }, start, "the hook left them different")
  end)

  it("name a bad option, and a schedule's unknown length", function()
    local messages = process.ranks(1, function(ddprt)
      local optim, schedules, messages = ddprt.optim, ddprt.schedules, {}
      local function trainer(optimizer)
        return ddprt.trainer { model = ddprt.nn.linear(1, 1), optimizer = optimizer }
      end
      for index, call in ipairs {
        { optim.adam, { betas = { 0.9, 1 } } },
        { optim.adam, { eps = 0 } },
        { trainer, optim.adamw { no_decay = { "bias", "norm" } } },
        { trainer, optim.sgd { lr = schedules.cosine { lr = 1 } } },
        { trainer, optim.sgd { lr = schedules.warmup({ epochs = 1 }, 1) } },
        { schedules.cosine, { lr = 1, steps = 5, epochs = 1 } },
        { schedules.cosine, {} },
        { schedules.steps, { lr = 1, fractions = { 50 } } },
        { schedules.warmup, {}, 1 },
      } do
        messages[index] = select(2, pcall(unpack(call)))
      end
      return messages
    end)[1]
    for index, part in ipairs {
      "adam: betas must be a list of two numbers, each from 0 and under 1",
      "adam: eps must be",
      "no_decay: the Lua pattern 'norm' matches no parameter; their names are weight, bias",
      "schedules.cosine: this run's length is not known",
      "schedules.warmup: this run's epochs have no known length",
      "give steps or epochs, not both",
      "schedules.cosine needs lr",
      "fractions must be a list in which each is a number from 0 to 1",
      "schedules.warmup needs a length",
    } do
      expect.mentions(messages[index], part)
    end
  end)
end)

describe("a schedule", function()
  it("counts in the job's epochs, and starts a cosine after the warm-up", function()
    local out = process.folder()
    local keys = "steps = nil, epochs = 3, "
      .. "lr = ddprt.schedules.warmup({ epochs = 1, from = 0.2 }, ddprt.schedules.cosine { lr = 0.4 })"
    process.summary { "train", jobs.small(keys), "--out", out, "--steps", 5, "--set", "batch=240" }
    expect.near({ 0.3, 0.4, 0.4, 0.2 + 0.2 * 0.5 ^ 0.5, 0.2 }, jobs.column(jobs.metrics(out), "lr"), 1e-12)
  end)
end)

describe("the example", function()
  it("of ZeRO learns", function()
    local summary = process.summary { "train", "-n", 2, "examples/zero.lua", "--steps", 80, "--set", "width=64" }
    assert.is_true(summary.test_accuracy > 0.7)
  end)

  it("of 1-bit Adam goes on learning on a bit a weight", function()
    local out = process.folder()
    local job = "examples/optimizers/one_bit_adam.lua"
    local summary = process.summary { "train", "-n", 2, job, "--steps", 200, "--set", "warmup=20", "--out", out }
    assert.is_true(summary.test_accuracy > 0.78)
    local bytes = jobs.column(jobs.metrics(out), "payload_bytes")
    assert.are.equal(4 * summary.parameters, bytes[20])
    assert.are.equal(bytes[20], jobs.metrics(out)[20].link_bytes) -- an all-reduce on 2 ranks sends its size
    assert.is_true(bytes[21] < bytes[20] / 31 and bytes[21] >= bytes[20] / 32)
  end)
end)
