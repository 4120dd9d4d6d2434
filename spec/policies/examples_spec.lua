local jobs = require "spec.support.jobs"
local manual = require "spec.support.manual"
local process = require "spec.support.process"

--- Trains the small job for 120 steps, checks that it learns, and returns its metrics.
local function learn(policy, ranks, ...)
  local out = process.folder()
  local words = { "train", "-n", ranks, jobs.small(), "--steps", 120, "--out", out, "--set", "lr=0.02" }
  local summary = process.summary(words, { flags = { "--policy", policy, ... } })
  assert(summary.test_accuracy > 0.85, policy .. " reached " .. summary.test_accuracy)
  return jobs.metrics(out)
end

describe("the example", function()
  it("adacomm shortens the period as the loss falls", function()
    local periods = jobs.column(learn("examples/policies/adacomm.lua", 2), "period")
    assert.is_true(periods[1] == 16 and periods[120] < 16)
  end)

  it("time_share lengthens the period when communication may take almost no time", function()
    local periods = jobs.column(learn("examples/policies/time_share.lua", 2, "--set", "share=1e-9"), "period")
    assert.are.same({ 4, 256 }, { periods[1], periods[120] })
  end)

  it("ring_gossip sends the weights to two neighbours", function()
    assert.are.equal(2 * 643 * 4, learn("examples/policies/ring_gossip.lua", 4)[9].payload_bytes)
  end)

  it("streaming_diloco sends the buckets in turn", function()
    local lines = learn("examples/policies/streaming_diloco.lua", 2, "--bucket-mb", 0.0004, "--set", "period=4")
    local payloads = jobs.column({ unpack(lines, 5, 8) }, "payload_bytes")
    assert.are.same({ 0, 123 * 4, 0, 520 * 4 }, payloads)
  end)

  it("phases.lua goes through its three phases", function()
    local out = process.folder()
    local words = { "train", "-n", 2, "examples/phases.lua", "--steps", 40, "--out", out }
    local summary = process.summary(words, { flags = { "--set", "warmup=5", "--set", "window=2" } })
    local lines = jobs.metrics(out)
    assert.are.same({ 1, 2, 3 }, { lines[5].phase, lines[6].phase, lines[40].phase })
    assert.is_true(lines[6].payload_bytes < lines[5].payload_bytes / 50 and summary.test_accuracy > 0.3)
  end)

  -- The job learns without any communication too, so these count the bytes.
  it("policies of the manual average all the weights, but only now and then", function()
    local snippets = manual.snippets "docs/policies.md"
    assert.is_true(#snippets >= 2)
    for _, snippet in ipairs(snippets) do
      local averagings = 0
      for _, bytes in ipairs(jobs.column(learn(snippet, 2), "payload_bytes")) do
        assert(bytes == 0 or bytes == 643 * 4, snippet .. " sent " .. bytes)
        averagings = averagings + bytes / (643 * 4)
      end
      assert(averagings >= 120 / 32 and averagings <= 120 / 2, snippet .. " averaged " .. averagings .. " times")
    end
  end)
end)
