local cells = require "ddprt.report.cells"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local modelled = require "ddprt.report.modelled"
local noise = require "ddprt.report.noise"
local page = require "ddprt.report.page"
local process = require "spec.support.process"
local report = require "ddprt.report"
local runs = require "spec.report.runs"
local terminal = require "ddprt.report.terminal"

--- A method that reaches a loss of 0.5 at step 50 of 100, with a step time for each seed.
local function costing(link_bytes, ...)
  local row = { method = ("m(%g, %s)"):format(link_bytes, table.concat({ ... }, ", ")), steps = 100, seeds = {} }
  local function loss(step)
    return step <= 45 and 1 or 0
  end
  for seed, step_ms in ipairs { ... } do
    row.seeds[seed] = { metrics = { loss = loss, step_ms = step_ms, link_bytes = link_bytes } }
  end
  return row
end

local function read(rows, networks)
  return report.read({ runs.comparison(rows) }, { target_loss = 0.5, networks = networks })
end

local function verdicts(rows)
  local words = {}
  for index, result in ipairs(read(rows).results) do
    words[index] = cells.verdict(result):gsub(" [%d.]+ .bit/s", "")
  end
  return words
end

describe("the test of a difference", function()
  local function spread(mean, deviation, count)
    return { mean = mean, deviation = deviation, count = count }
  end

  it("has the critical values of Student's t, at 95% on both sides", function()
    -- With equal deviations and counts there are 2 (count - 1) degrees of freedom, and with one at 0, count - 1.
    for _, case in ipairs { { 2, 0, 12.706 }, { 2, 1, 4.303 }, { 3, 1, 2.776 }, { 6, 0, 2.571 }, { 16, 1, 2.042 } } do
      local count, other, critical = unpack(case)
      local gap = critical * math.sqrt((1 + other) / count)
      assert.is_true(noise.is_lower(spread(0, 1, count), spread(1.002 * gap, other, count)))
      assert.is_false(noise.is_lower(spread(0, 1, count), spread(0.998 * gap, other, count)))
    end
  end)

  it("finds a difference between equal methods at most one time in twenty", function()
    math.randomseed(1)
    local function normal()
      return math.sqrt(-2 * math.log(1 - math.random())) * math.cos(2 * math.pi * math.random())
    end
    local found = 0
    for _ = 1, 2000 do
      local a, b = noise.spread({ 1, 2, 3 }, normal), noise.spread({ 1, 2, 3 }, normal)
      found = found + ((noise.is_lower(a, b) or noise.is_lower(b, a)) and 1 or 0)
    end
    assert.is_true(found > 20 and found < 100, found)
  end)
end)

describe("a verdict", function()
  it("says on which links a method reaches the target first", function()
    assert.are.same(
      { "-", "below", "on any link", "on no link", "above", "-" },
      verdicts {
        costing(1e6, 10, 10.1),
        costing(0, 18, 18.1),
        costing(1e5, 9, 9.1),
        costing(2e6, 11, 11.1),
        costing(2e6, 6, 6.1),
        { method = "stuck", seeds = { {}, {} } },
      }
    )
  end)

  it("gives the rate at which the modelled times meet", function()
    local rows = { costing(1e6, 10, 10), costing(0, 18, 18) }
    local rate = read(rows).results[2].break_even_bits_per_second
    expect.near(1e9, rate, 1e8) -- 8 ms more a step, for 8 Mbit less and their headers
    local results = read(rows, { ("%.0fbit"):format(rate) }).results
    expect.near(results[1].modelled_seconds, results[2].modelled_seconds, 1e-4)
  end)

  it("goes only as far as the difference exceeds the noise", function()
    local first = costing(1e6, 10, 14, 12)
    assert.are.same(
      { "-", "no clear win", "below", "no clear win" },
      verdicts { first, costing(1e6, 9, 13, 11), costing(1e5, 9, 13, 11), costing(2e6, 11, 15, 13) }
    )
    -- The gap in a step must be 2.776 standard errors of 2 sqrt(2/3) ms, and 7.2 Mbit must make up 3.53 ms of it.
    expect.near(7.2e6 / 3.53e-3, read({ first, costing(1e5, 9, 13, 11) }).results[2].break_even_bits_per_second, 2e8)
  end)

  it("is not given from one seed, in the table or in the page's words", function()
    local findings = read { costing(1e6, 10), costing(1e5, 5) }
    assert.are.same({ nil, "one seed" }, { findings.results[2].beats_first, findings.results[2].no_verdict })
    expect.mentions(terminal(findings), "needs more seeds")
    local html = page(findings, {}, true)
    assert.is_nil(html:find "was first to" or html:find "× faster")
    expect.mentions(html, "put the least on the link", "10× less")
    expect.mentions(
      page(read { costing(1e6, 10, 10.1), costing(1e5, 5, 5.1) }, {}, true),
      "was first to",
      "2.0× faster"
    )
  end)

  it("holds both with no latency and with the greatest that was asked for", function()
    local folder = runs.comparison { costing(1e6, 10, 10), costing(1e5, 9, 9), costing(1e4, 11, 11) }
    local seconds = modelled.seconds
    finally(function()
      modelled.seconds = seconds
    end)
    local waits = { [1e8] = 2, [1e7] = 3, [1e6] = 1 } -- for the latency in each step, by the run's bytes
    function modelled.seconds(run, net, last_step)
      local near = seconds(run, { bits_per_second = net.bits_per_second, latency_seconds = 0 }, last_step)
      return near + (last_step or 100) * waits[run.total.link_bytes] * net.latency_seconds
    end
    local findings = report.read({ folder }, { target_loss = 0.5, networks = { "1gbit", "1gbit,10ms" } })
    local results = findings.results
    assert.are.same({ "below", "below" }, { results[2].beats_first, results[3].beats_first })
    expect.near(7.2e6 / 9e-3, results[2].break_even_bits_per_second, 8e7) -- the latency costs it 10 ms a step
    expect.near(7.92e6 / 1e-3, results[3].break_even_bits_per_second, 8e8) -- and this one loses 1 ms with none
    expect.mentions(terminal(findings), "with no latency and with 10 ms")
  end)

  it("is not given for a method that diverged or lost a seed, which wins no column either", function()
    local diverged, unlucky = costing(1e5, 5, 5), costing(1e5, 5, 5, 5)
    for _, seed in ipairs(diverged.seeds) do
      local loss = seed.metrics.loss
      function seed.metrics.loss(step)
        return step > 80 and 1e3 or loss(step)
      end
    end
    unlucky.seeds[3].state = "failed"
    for _, row in ipairs { diverged, unlucky } do
      assert.are.same({ "-", "-" }, verdicts { costing(1e6, 10, 10), row })
      assert.are.same({ "-", "-" }, verdicts { row, costing(1e6, 10, 10) })
      local html = page(read { costing(1e6, 10, 10), row }, {}, true)
      assert.is_nil(html:find "was first to" or html:find "put the least")
    end
    expect.mentions(terminal(read { diverged }), ": seeds 1, 2: diverged")
  end)

  it("has a default target that a diverged first row does not make trivial", function()
    local function rising(step)
      return step
    end
    local function falling(step)
      return step <= 5 and 1 or 0.2504
    end
    local rows = { { method = "a", metrics = { loss = rising } }, { method = "b", metrics = { loss = falling } } }
    rows[2].steps = 40
    assert.are.equal(0.251, report.read({ runs.comparison(rows) }).target_loss)
  end)

  it("is not given where nothing crosses a link", function()
    assert.are.same({ "-", "-" }, verdicts { costing(0, 10, 10), costing(0, 5, 5) })
  end)
end)

describe("--network", function()
  it("gives each network's times, the first as modelled_seconds, and marks them", function()
    local folder = runs.comparison { costing(1e6, 10, 12) }
    local words =
      { "report", folder, "--target-loss", 0.5, "--network", "100mbit", "--network=1gbit", "--network=1Gbit" }
    local result = process.summary(words).results[1]
    assert.are.same({ 2, result.modelled_seconds }, { #result.networks, result.networks[1].modelled_seconds })
    -- Headers add a few percent to 80 and 8 ms a step.
    expect.near({ 1.1 + 8, 1.1 + 0.8 }, { result.modelled_seconds, result.networks[2].modelled_seconds }, 0.7)
    expect.near(result.modelled_seconds / 2, result.networks[1].modelled_seconds_to_target, 1e-6)
    expect.near(0.2 / 2 ^ 0.5, result.modelled_seconds_sd, 1e-6)
    expect.mentions(
      process.ddprt(words).stdout,
      "modelled time",
      "modelled to loss 0.5",
      "at 100 Mbit/s",
      "at 1 Gbit/s"
    )
    for _, ending in ipairs { ".html", ".md", ".tex", ".csv", "-plots/loss-modelled-1Gbit.svg" } do
      expect.mentions(process.read(folder .. "/report" .. ending), "modelled")
    end
  end)

  it("says why a run has no such time", function()
    local findings = read({ costing(1e6, 10) }, { "1gbit,20ms" })
    assert.is_nil(findings.results[1].modelled_seconds)
    expect.mentions(terminal(findings), "not known", "no modelled time: ")
  end)

  it("may change when a comparison is resumed, which keeps it for `report`, and drops the old plots", function()
    local job, out = jobs.small(), process.folder()
    local function compare(...)
      return process.summary { "compare", job, "-n", 2, "--threads", 1, "--out", out, "--resume", ... }
    end
    local slow = compare("--network", "100kbit").results[1]
    local fast = compare("--network", "1mbit", "--target-loss", 9).results[1]
    assert.are.equal(slow.seconds, fast.seconds) -- it did not train again
    assert.is_true(slow.modelled_seconds - fast.modelled_seconds > 0.8 * 8 * slow.link_bytes / 1e5)
    local plots = process.execute({ "ls", out .. "/report-plots" }).stdout
    assert.is_truthy(plots:find "1Mbit" and not plots:find "100kbit")
    assert.are.equal(fast.modelled_seconds, process.summary({ "report", out }).results[1].modelled_seconds)
  end)

  it("refuses what is no network", function()
    expect.failure(process.ddprt { "report", process.folder(), "--network", "fast" }, "--network takes RATE")
  end)
end)
