local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local plots_of = require "ddprt.report.plots"
local process = require "spec.support.process"
local report = require "ddprt.report"
local runs = require "spec.report.runs"
local terminal = require "ddprt.report.terminal"

local function at(method, lr, test_loss, more)
  local row = more or {}
  row.method, row.summary, row.swept = method, { test_loss = test_loss }, row.swept or {}
  table.insert(row.swept, { "lr", lr })
  return row
end

local function read(rows)
  return report.read { runs.comparison(rows) }
end

local function plot_named(findings, name)
  for _, plot in ipairs((plots_of(findings))) do
    if plot.name == name then return plot end
  end
end

describe("a swept learning rate", function()
  it("is each method's own best by mean test loss, which sets the baseline and the target", function()
    local function lucky(test_loss)
      return { summary = { test_loss = test_loss } }
    end
    local findings = read {
      at("a", 0.01, 2, { metrics = { loss = 5 } }),
      at("a", 0.1, 1, { metrics = { loss = 0.7004 } }),
      at("a", 1, nil, { metrics = { loss = 0.1 }, seeds = { lucky(0.5), lucky(2.5) } }),
      at("b", 0.01, 3, { metrics = { loss = 9 } }),
      at("b", 0.1, 2.5),
      at("b", 1, 2, { metrics = { loss = 0.6 } }),
    }
    assert.are.same({ false, true, false, false, false, true }, jobs.column(findings.results, "best"))
    assert.are.same({ [2] = true }, jobs.column(findings.results, "baseline"))
    assert.are.same({ [6] = { "lr" } }, jobs.column(findings.results, "best_at_edge"))
    assert.are.equal(0.701, findings.target_loss)
    assert.are.equal("bars: 1 s.d.", plot_named(findings, "sweep-lr-test_loss").note)
    local methods, all = terminal(findings):match "(.*)Every learning rate(.*)"
    expect.mentions(methods, "a, lr=0.1 ", "b, lr=1: the best lr is at the edge")
    assert.is_nil(methods:find "lr=0.01")
    expect.mentions(all, "a, lr=0.01 ", "b, lr=0.1 ")
  end)

  it("goes by the training loss where there is no test", function()
    local findings = read { at("a", 1, nil, { metrics = { loss = 2 } }), at("a", 2), { method = "fixed" } }
    assert.are.same({ false, true }, jobs.column(findings.results, "best"))
  end)

  it("is never one that diverged or failed on some seed, or that finished none", function()
    local function rising(step)
      return step
    end
    local findings = read {
      at("a", 1, 3),
      at("a", 2, 1, { seeds = { {}, { state = "failed" } } }),
      at("a", 3, 1, { state = "interrupted" }),
      at("a", 4, 1, { metrics = { loss = 0 / 0 } }),
      at("a", 5, 1, { metrics = { loss = rising } }),
      at("a", 6, nil, { metrics = { loss = 0.1 } }),
      at("b", 1, 1, { state = "failed" }),
    }
    assert.are.same({ true, false, false, false, false, false, false }, jobs.column(findings.results, "best"))
    expect.mentions(terminal(findings), "a, lr=4; a, lr=5: diverged", "b, lr=1: no learning rate is best")
    local points = plot_named(findings, "sweep-lr-test_loss").curves[1].points
    assert.are.same({ 3 }, jobs.column(points, "value"))
    assert.are.equal("diverged or unfinished at 5", points[5].failure)
    assert.are.equal("×: diverged or unfinished", plot_named(findings, "sweep-lr-test_loss").note)
  end)

  it("goes by the seeds that all rates have finished, if the comparison was stopped, and says so", function()
    local function seeds(first, second)
      local other = second and { summary = { test_loss = second } } or { state = "not started", summary = false }
      return { seeds = { { summary = { test_loss = first } }, other } }
    end
    local findings = read { at("a", 1, nil, seeds(3, 3)), at("a", 2, nil, seeds(1, 5)), at("a", 3, nil, seeds(2)) }
    assert.are.same({ false, true, false }, jobs.column(findings.results, "best"))
    findings = read { at("a", 1, nil, seeds(3, 3)), at("a", 2, nil, seeds(1)) }
    assert.are.same({ false, true }, jobs.column(findings.results, "best"))
    expect.mentions(terminal(findings):match "(.*)Every learning rate", "the best may change")
  end)

  it("is not passed off as chosen where it made no difference", function()
    local printed = terminal(read { at("a", 1, 2), at("a", 2, 2) })
    expect.mentions(printed:match "(.*)Every learning rate", "a, lr=1: another learning rate trained exactly alike")
  end)

  it("is known by its usual names", function()
    for _, name in ipairs { "LR", "outer_lr", "learning_rate", "outer_learning_rate" } do
      local rows = {}
      for index, test_loss in ipairs { 2, 1 } do
        rows[index] = { method = "a", swept = { { name, index } }, summary = { test_loss = test_loss } }
      end
      assert.are.same({ false, true }, jobs.column(read(rows).results, "best"))
    end
  end)

  it("may be one whose first batch was easy", function()
    local function loss(step)
      return step == 1 and 0.1 or 1
    end
    assert.is_true(read({ at("a", 1, 1, { metrics = { loss = loss } }), at("a", 2, 2) }).results[1].best)
  end)

  it("is chosen for each value of another swept name, and both are plotted", function()
    local function period(p, lr, test_loss)
      return at("d{period=$p}", lr, test_loss, { swept = { { "p", p } } })
    end
    local findings =
      read { at("a", 1, 2), at("a", 2, 1), period(64, 1, 5), period(64, 2, 6), period(16, 1, 4), period(16, 2, 3) }
    assert.are.same({ false, true, true, false, false, true }, jobs.column(findings.results, "best"))
    local level, line = unpack(plot_named(findings, "sweep-p-test_loss").curves)
    assert.are.same({ true, 1 }, { level.is_level, level.points[1].value })
    assert.are.same({ { 16, 64 }, { 3, 5 } }, { jobs.column(line.points, "x"), jobs.column(line.points, "value") })
    local by_rate = plot_named(findings, "sweep-lr-test_loss").curves
    assert.are.same({ "a", "d{period=$p}, p=64", "d{period=$p}, p=16" }, jobs.column(by_rate, "name"))
    assert.are.same({ 4, 3 }, jobs.column(by_rate[3].points, "value"))
    assert.are.equal(3, #plot_named(findings, "loss-steps").curves)
  end)
end)

describe("the trade-off", function()
  it("has on its front the finished methods that no other beats in both loss and bytes", function()
    local rows, ends = {}, { { 1e9, 2 }, { 1e8, 2.1 }, { 2e8, 2.2 }, { 0, 4 }, { 1e8, 2.3 }, { 1e7, 2.5 }, { 1, 1 } }
    for index, pair in ipairs(ends) do
      rows[index] = { method = "m" .. index, summary = { link_bytes = pair[1], test_loss = pair[2] } }
    end
    rows[7].state = "failed"
    rows[8] = { method = "m8", summary = { link_bytes = 2, test_loss = 1 }, seeds = { {}, { state = "failed" } } }
    local plot = plot_named(read(rows), "test-loss-bytes")
    assert.are.same({ 0, 1e7, 1e8, 1e9 }, jobs.column(plot.front, "x"))
    local place = plot.x.place
    assert.is_true(place(0) >= 0 and place(0) < place(1e7) and place(1e9) <= 1)
    expect.near(place(1e8) - place(1e7), place(1e9) - place(1e8), 1e-12)
  end)
end)

describe("times of runs that shared the machine", function()
  it("are marked in every form", function()
    local folder = runs.comparison { at("a", 1, 1, { shared_machine = true }), at("a", 2, 2), { method = "alone" } }
    local printed = process.expect_success(process.ddprt { "report", folder }).stdout
    assert.is_truthy(printed:find "\na, lr=1[^\n]* 10.0 ms !" and not printed:find "\nalone[^\n]*!")
    for ending, mark in pairs {
      [".html"] = "ms†",
      [".md"] = "ms †",
      [".tex"] = "ms$^\\dagger$",
      ["-plots/loss-seconds.svg"] = "shared",
      ["-plots/step_ms.svg"] = "shared",
      ["-plots/sweep-lr-mean_step_ms.svg"] = "shared",
    } do
      expect.mentions(process.read(folder .. "/report" .. ending), mark, "other runs shared the machine")
    end
    assert.is_nil(process.read(folder .. "/report-plots/loss-steps.svg"):find "shared")
    assert.are.same(
      { true, false, false },
      jobs.column(process.summary({ "report", folder }).results, "shared_machine")
    )
  end)
end)
