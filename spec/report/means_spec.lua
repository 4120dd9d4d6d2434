--- The summary's mean times, which show what a median hides.
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Every fourth step takes 20 ms more, as an averaging of local SGD might.
local SLOW_AT_TIMES = [[{ on_step = function(run)
  local until_then = ddprt.seconds() + (run.step % 4 == 0 and 0.02 or 0)
  while ddprt.seconds() < until_then do end
end }]]

--- The metrics are rounded to a microsecond; `share` is for an error that grows with the mean.
local function expect_means(summary, out, share)
  for _, name in ipairs { "step_ms", "sync_ms", "exposed_sync_ms" } do
    local times, sum = jobs.column(jobs.metrics(out), name), 0
    for _, time in ipairs(times) do
      sum = sum + time
    end
    expect.near(sum / #times, summary["mean_" .. name], 1e-3 + share * sum / #times, name)
    table.sort(times)
    local median = times[math.ceil(#times / 2)]
    expect.near(median, summary[name], 1e-3 + 1e-3 * median, name)
  end
end

describe("the mean times", function()
  it("are beside the medians, cover a resumed run, and are what people read", function()
    local out = process.folder()
    local words = { "train", jobs.small(), "--policy", SLOW_AT_TIMES, "--out", out, "--resume" }
    expect_means(process.summary(words, { flags = { "--steps", 4 } }), out, 1e-5)
    local result = process.expect_success(process.ddprt(words, { flags = { "--steps", 7, "--json" } }))
    local summary = require("dkjson").decode(result.stdout)
    expect_means(summary, out, 1e-5)
    local format = "%.4g ms a step on average, of which %.4g ms"
    expect.mentions(result.stderr, format:format(summary.mean_step_ms, summary.mean_exposed_sync_ms))
  end)

  it("cover the steps of a checkpoint that holds only medians", function()
    local out = process.folder() .. "/run"
    process.execute { "cp", "-r", "spec/fixtures/run-v1", out }
    local words = { "train", "-n", 2, "--threads", 1, "spec/fixtures/run-v1.lua", "--out", out, "--resume" }
    expect_means(process.summary(words), out, 5e-4)
  end)

  it("are in the tables of bench and replay", function()
    local trace, gradients = process.folder(), {}
    for step = 1, 4 do
      gradients[("gradients/%d/w"):format(step)] = { 1 }
    end
    process.write(trace .. "/rank0.safetensors", jobs.vectors(gradients))
    local bench = process.ddprt { "bench", "--shapes", jobs.small(), "--steps", 4, "--policy", SLOW_AT_TIMES }
    local replay = process.ddprt { "replay", trace, "--policy", SLOW_AT_TIMES }
    -- These are lower bounds, which no load can break.
    assert.is_true(tonumber(bench.stdout:match "(%S+) ms a step") >= 5, bench.stdout)
    assert.is_true(tonumber(replay.stdout:match "x +([%d.]+)") >= 5, replay.stdout)
  end)
end)
