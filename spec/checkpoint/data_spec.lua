--- Data that differs from a checkpoint's, or between ranks.
local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local kit = require "spec.checkpoint.kit"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"

local data = ddprt.data

--- 512 samples. `edit` may change the tensors.
local function set_of(edit, options)
  local inputs = ddprt.generator("shared", 7):normal(ddprt.zeros { 512, 12 })
  local labels = select(2, inputs:narrow(2, 0, 3):topk(1, { dim = 2 })):view(-1)
  if edit then edit(inputs, labels) end
  return data.dataset(inputs, labels, options)
end

local function one_label(_, labels)
  local label = labels:narrow(1, 3, 1)
  label:fill((label:item() + 1) % 3)
end

local function skewed(split, skew)
  local sets = data.split(set_of(), split)
  return { train = data.skew(sets.train, skew or { alpha = 1 }), test = sets.test }
end

local function scaled(factor)
  local function transform(inputs)
    return inputs:mul(factor)
  end
  return set_of(nil, { transform = transform })
end

local function configured(config)
  local function transform(inputs)
    return inputs:mul(config.normalising.factors[2])
  end
  return set_of(nil, { transform = transform })
end

local function from_function(set)
  return function(request)
    return set:batch(ddprt.tensor({ request.index }, { dtype = "i32" }))
  end
end

describe("a resume #cpu", function()
  local seed_before = require("ddprt.ffi.generator").seed
  teardown(function()
    require("ddprt.ffi.generator").seed = seed_before
  end)

  -- What the message says, the data that saved, and the data that is refused.
  for _, case in ipairs {
    { "training data has changed (labels", set_of(), set_of(one_label) },
    {
      "training data has changed (inputs",
      set_of(),
      set_of(function(inputs)
        inputs:view(-1):narrow(1, 50, 1):add(1e-3)
      end),
    },
    {
      "test data has changed (labels",
      { train = set_of(), test = set_of() },
      { train = set_of(), test = set_of(one_label) },
    },
    { "test data has changed (it was a data set, and is not given", { train = set_of(), test = set_of() }, set_of() },
    { "(split", data.split(set_of()), data.split(set_of(), { seed = 1 }) },
    { "(split", skewed(), skewed { seed = 1 } },
    { "(size: 410 samples then, and 256", skewed(), skewed { test = 0.5 } },
    { "skew{alpha=1, seed=0} then, and skew{alpha=2, seed=0} now", skewed(), skewed(nil, { alpha = 2 }) },
    { "and skew{alpha=1, seed=1} now", skewed(), skewed(nil, { alpha = 1, seed = 1 }) },
    { "then split{test=0.2, seed=1}", data.split(skewed().train), data.split(skewed().train, { seed = 1 }) },
    { "(normalising: off then, and on now", set_of(), data.normalize(set_of()) },
    { "other statistics", data.normalize(data.split(set_of())), data.split(data.normalize(set_of()).train) },
    { "its transform", scaled(1), scaled(2) },
    { "its transform", set_of(), scaled(1) },
    {
      "its transform",
      configured { normalising = { factors = { 1, 2 } } },
      configured { normalising = { factors = { 1, 3 } } },
    },
    { "the tensor data.train.set.labels has other values", from_function(set_of()), from_function(set_of(one_label)) },
  } do
    it("refuses other data: " .. case[1], function()
      local out = process.folder()
      local function resume(given, steps, is_reset)
        local options = { out = out, resume = true, steps = steps, reset_state = is_reset }
        return select(2, runs.train(runs.job { data = given }, options))
      end
      resume(case[2], 1)
      kit.refuses({ case[1], "--reset-state" }, resume, case[3], 2)
      assert.is_nil(resume(case[2], 2):find "warning")
      expect.mentions(resume(case[3], 3, true), case[1])
    end)
  end

  it("goes on when a transform's table has changed in a field that it does not name", function()
    local out, said = process.folder(), nil
    for steps = 1, 2 do
      local set = configured { length = steps, normalising = { factors = { 1, 2 } } }
      said = select(2, runs.train(runs.job { data = set }, { out = out, resume = true, steps = steps }))
    end
    expect.mentions(said, "resuming after step 1", "a table that the training data's transform refers to has changed")
  end)

  for _, read in ipairs { "FACTOR", "ddprt.args.factor" } do
    it("refuses a transform that reads another " .. read, function()
      local set = "ddprt.data.dataset(inputs, labels, { transform = function(x) return x:mul(%s) end })"
      local keys = 'data = rawset(_G, "FACTOR", %s) and ' .. set
      local job, out = jobs.small(keys:format(read == "FACTOR" and "ddprt.args.factor" or 1, read)), process.folder()
      local function resume(steps, factor)
        return process.ddprt { "train", job, "--steps", steps, "--set", "factor=" .. factor, "--out", out, "--resume" }
      end
      process.expect_success(resume(1, 2))
      expect.failure(resume(2, 3), "its transform")
      process.expect_success(resume(2, 2))
    end)
  end

  it("knows a data set by its values at the start, though training changes them", function()
    local out = process.folder()
    for steps = 2, 4, 2 do
      local labels
      local set = set_of(function(_, own)
        labels = own
      end)
      local function on_step()
        one_label(nil, labels)
      end
      runs.train(runs.job { data = set, policy = { on_step = on_step } }, { out = out, resume = true, steps = steps })
      assert.are.equal((set_of()._labels:totable()[4] + steps) % 3, labels:totable()[4])
    end
  end)
end)

describe("data on several ranks #cpu", function()
  it("must be the same on all, unless skew made it", function()
    local function train(keys)
      return process.ddprt { "train", "-n", 2, jobs.small(keys) }
    end
    local random = "ddprt.data.dataset(inputs:clone():add(math.random()), labels)"
    expect.failure(
      train("data = " .. random),
      "training data differs between the ranks, in its inputs",
      "math.randomseed"
    )
    expect.failure(train("data = { train = ddprt.data.dataset(inputs, labels), test = " .. random .. " }"), "test data")
    expect.failure(
      train "data = ddprt.data.split(ddprt.data.dataset(inputs, labels), { seed = ddprt.world().rank })",
      "in its split"
    )
    process.expect_success(train("data = math.randomseed(1) or " .. random))
  end)

  it("that is skewed resumes on another rank count", function()
    local job = jobs.small "data = ddprt.data.skew(ddprt.data.dataset(inputs, labels), { alpha = 0.5 })"
    local out = process.folder()
    for ranks = 1, 2 do
      process.expect_success(process.ddprt { "train", job, "-n", ranks, "--steps", ranks, "--out", out, "--resume" })
    end
    assert.are.equal(2, #jobs.metrics(out))
  end)
end)
