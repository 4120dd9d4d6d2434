--- Lengths in epochs, across resumes that change the size of a step. An epoch has 64 samples.
local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"

local schedules = ddprt.schedules

--- Four epochs: 1.5 in batches of 8, then 1 in batches of 16, and the rest in batches of 4.
local SIZES, STOPS = { 8, 16, 4 }, { 12, 16 }

--- For each step, the epochs that are over before and after it.
local SPANS = {}
for step = 1, 40 do
  local before = step == 1 and 0 or SPANS[step - 1][2]
  SPANS[step] = { before, before + (step <= 12 and 8 or step <= 16 and 16 or 4) / 64 }
end

local function metrics_of(make, length)
  local out, said = process.folder(), ""
  for index, size in ipairs(SIZES) do
    local job = runs.job(make())
    job.batch_size, job.steps, job.epochs = size, length, not length and 4 or nil
    said = said .. select(2, runs.train(job, { out = out, resume = true, steps = STOPS[index] }))
  end
  assert.is_nil(said:find "planned for", said)
  return jobs.metrics(out)
end

local function expect_rates(schedule, wanted_of, length)
  local wanted = {}
  for step, span in ipairs(SPANS) do
    wanted[step] = wanted_of(span[1], span[2], step)
  end
  local function make()
    return { lr = schedule }
  end
  expect.near(wanted, jobs.column(metrics_of(make, length), "lr"), 1e-12)
end

local function cosine(progress)
  return 0.05 * (1 + math.cos(math.pi * math.max(0, math.min(progress, 1))))
end

describe("across resumes with other batch sizes #cpu", function()
  local seed_before = require("ddprt.ffi.generator").seed
  teardown(function()
    require("ddprt.ffi.generator").seed = seed_before
  end)

  it("a cosine follows the epochs", function()
    for _, case in ipairs { { {}, 4 }, { { epochs = 3 }, 3 }, { { fraction = 0.5 }, 2 } } do
      case[1].lr = 0.1
      expect_rates(schedules.cosine(case[1]), function(before)
        return cosine(before / case[2])
      end)
    end
  end)

  it("the rate drops after the given epochs", function()
    for unit, list in pairs { epochs = { 1, 2, 3 }, fractions = { 0.25, 0.5, 0.75 } } do
      expect_rates(schedules.steps { lr = 0.1, factor = 0.5, [unit] = list }, function(before)
        return 0.1 * 0.5 ^ math.floor(before)
      end)
    end
  end)

  it("a warm-up and its cosine each keep their own unit", function()
    expect_rates(schedules.warmup({ epochs = 2 }, schedules.cosine { lr = 0.1 }), function(before, after)
      return after <= 2 and 0.1 * after / 2 or cosine((before - 2) / 2)
    end)
    expect_rates(schedules.warmup(4, schedules.cosine { lr = 0.1 }), function(before, _, step)
      return step <= 4 and 0.1 * step / 4 or cosine((before - 0.5) / 3.5)
    end)
    expect_rates(schedules.warmup({ epochs = 1 }, schedules.cosine { lr = 0.1 }), function(_, after, step)
      return step <= 8 and 0.1 * after or cosine((step - 9) / 32)
    end, 40)
  end)

  it("run.epochs_at counts them for a schedule of the user's", function()
    expect_rates(function(step, run)
      return run.epochs_at(step) / 100
    end, function(_, after)
      return after / 100
    end)
  end)

  it("phases end with their epochs", function()
    local lines = metrics_of(function()
      return { policy = ddprt.policies.phases { { epochs = 1 }, { epochs = 1 }, { epochs = 1 }, {} } }
    end)
    assert.are.same(jobs.column(lines, "epoch"), jobs.column(lines, "phase"))
  end)
end)

describe("across a resume on another rank count #cpu", function()
  it("the rate drops with the epoch, though the steps do not divide the samples", function()
    local job = jobs.small "steps = nil, epochs = 3, lr = ddprt.schedules.steps { lr = 0.1, epochs = { 1, 2 } }"
    local out = process.folder()
    local words = { "train", job, "--out", out, "--resume", "--set", "batch=35" }
    process.expect_success(process.ddprt(words, { flags = { "--steps", 5 } }))
    process.expect_success(process.ddprt(words, { flags = { "-n", 3 } }))
    local lines = jobs.metrics(out)
    assert.are.equal(5 + 2 + 4 + 4, #lines)
    for _, line in ipairs(lines) do
      expect.near(0.1 ^ line.epoch, line.lr, 1e-12)
    end
  end)
end)
