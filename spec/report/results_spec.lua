local cells = require "ddprt.report.cells"
local expect = require "spec.support.expect"
local process = require "spec.support.process"
local report = require "ddprt.report"
local runs = require "spec.report.runs"
local terminal = require "ddprt.report.terminal"

--- 1 until `step`, and 0 after it. Up to step 100 the loss is smoothed over 10 steps, so it is 0.5 at `step` + 5.
local function drop_after(step)
  return function(now)
    return now <= step and 1 or 0
  end
end

local function read(list, target_loss)
  local folders = {}
  for index, run in ipairs(list) do
    run.steps, run.hook = run.steps or 100, run.hook or "hook" .. index
    folders[index] = runs.write(run)
  end
  return report.read(folders, { target_loss = target_loss })
end

local function costing(step_ms, payload_bytes, more)
  local run = more or {}
  run.metrics = { loss = drop_after(45), step_ms = step_ms, payload_bytes = payload_bytes, link_bytes = run.link_bytes }
  return run
end

describe("a comparison's figures", function()
  it("time a run to the target on its smoothed loss, which one lucky batch does not reach", function()
    local function loss(step)
      return step == 20 and 0 or drop_after(45)(step)
    end
    local result = read({ { metrics = { loss = loss }, summary = { test_accuracy = 0.75 } } }, 0.5).results[1]
    expect.near({ 50, 0.5 }, { result.steps_to_target, result.seconds_to_target }, 1e-12)
    expect.near(
      { 0.75, 0, 1e5, 10 },
      { result.test_accuracy, result.loss, result.payload_bytes, result.mean_step_ms },
      1e-9
    )
  end)

  it("have the last test's loss and perplexity and the bytes on the link, with their spread", function()
    local function seeded(seed, test_loss)
      local summary = { test_loss = test_loss, test_perplexity = 10 * test_loss, link_bytes = 1000 * seed }
      return { hook = "fp16", seed = seed, summary = summary, metrics = { test_loss = 9 } }
    end
    local findings = read { seeded(1, 2), seeded(2, 3), seeded(3, 7) }
    local got = findings.results[1]
    expect.near({ 4, 7 ^ 0.5, 40 }, { got.test_loss, got.test_loss_sd, got.test_perplexity }, 1e-12)
    expect.near({ 2000, 1000 }, { got.link_bytes, got.link_bytes_sd }, 1e-9)
    expect.mentions(terminal(findings), "perplexity", "4.000 +-2.646", "2 kB +-1.00")
    assert.is_nil(terminal(read { { summary = { test_loss = 2 } } }):find "perplexity")
  end)

  it("pass off no earlier test as the last", function()
    local function halfway(step)
      return step == 50 and 0.5
    end
    local folder = runs.write { steps = 100, metrics = { test_loss = halfway } }
    expect.mentions(terminal(report.read { folder }), "last tested at step 50 of 100")
    process.write(folder .. "/summary.json", '{"test_loss":null}')
    assert.is_nil(report.read({ folder }).results[1].test_loss)
  end)

  it("take all bytes for an all-reduce's where the metrics have no link_bytes", function()
    assert.are.equal(100 * 1.5e6, read({ costing(10, 1e6, { ranks = 4 }) }).results[1].link_bytes)
  end)

  it("give no time for a run whose first steps are not in its metrics", function()
    local whole, branch = runs.write(costing(10, 1e6, { steps = 100 })), runs.write(costing(20, 0, { steps = 100 }))
    process.write(branch .. "/metrics.jsonl", process.read(branch .. "/metrics.jsonl"):match '{"step":41,.*')
    local findings = report.read({ whole, branch }, { target_loss = 0.5 })
    local result = findings.results[2]
    expect.near(20, result.mean_step_ms, 1e-9)
    assert.are.same({}, { result.seconds_to_target, result.no_verdict })
    expect.mentions(terminal(findings), "not known", "40 of 100 steps are missing from the metrics")
  end)

  it("give the last test of a killed run, however many it had", function()
    local function accuracy(step)
      return step / 2048
    end
    local run = { steps = 1024, summary = false, metrics = { test_accuracy = accuracy } }
    assert.are.equal(0.5, read({ run }).results[1].test_accuracy)
  end)

  it("say that a run changed its code", function()
    local function reloaded(step)
      return step % 30 == 0 and '"mine.lua"'
    end
    local findings = read { { metrics = { reloaded = reloaded } } }
    expect.mentions(terminal(findings), "--watch changed its code at step 30")
  end)

  it("keep apart a run that was resumed with other settings, and do not place it if its link changed", function()
    local folders = {}
    for seed, earlier in ipairs { "[]", '[{"last_step":40,"ranks":4,"link_bits_per_second":1e8}]' } do
      folders[seed] = runs.write(costing(10, 1e6 / seed, { steps = 100, hook = "fp16", seed = seed }))
      local path = folders[seed] .. "/run.json"
      process.write(path, '{"earlier":' .. earlier .. "," .. process.read(path):sub(2))
    end
    local findings = report.read(folders, { target_loss = 0.5 })
    assert.are.same({ 2 }, { #findings.results, findings.results[2].no_verdict })
    expect.mentions(terminal(findings), "up to step 40 it had no --hook", "--link 100000000bit", "-n 4")
  end)

  it("aim by default at the lowest loss that all reach, unless one hardly learns", function()
    local function falling_to(floor)
      return {
        metrics = {
          loss = function(step)
            return step <= 60 and 1 or floor
          end,
        },
      }
    end
    assert.are.equal(0.301, read({ falling_to(0.2), falling_to(0.3004) }).target_loss)
    assert.are.equal(1.01, read({ falling_to(0.2), { metrics = { loss = 7 } } }).target_loss)
    assert.are.equal(0.201, read({ falling_to(0.2004), { metrics = { loss = 0 / 0 } } }).target_loss)
  end)

  it("average the seeds of one experiment, and nothing else", function()
    local function seeded(seed, accuracy, more)
      local run = more or {}
      run.hook, run.seed, run.summary = "fp16", seed, { test_accuracy = accuracy }
      run.metrics = { loss = drop_after(seed == 2 and 100 or 45) }
      return run
    end
    local results = read(
      { seeded(0, 0.7), seeded(1, 0.8), seeded(2, 0.9), seeded(0, 0.1), seeded(3, 0.2, { set = { lr = 1 } }) },
      0.5
    ).results
    assert.are.same({ 3, 3, 2 }, { #results, results[1].seeds, results[1].reached })
    expect.near(
      { 0.8, 0.1, 0.1, 0.2 },
      { results[1].test_accuracy, results[1].test_accuracy_sd, results[2].test_accuracy, results[3].test_accuracy },
      1e-12
    )
    assert.are.equal("2 of 3 seeds", cells.figure(results[1], { key = "seconds_to_target", unit = "time" }))
    assert.are_not.equal(results[1].name, results[2].name)
  end)
end)

describe("reading a run's folder", function()
  local function with_metrics(change, summary)
    local folder = runs.write { steps = 3, summary = summary }
    process.write(folder .. "/metrics.jsonl", (change(process.read(folder .. "/metrics.jsonl"))))
    return folder
  end
  local function ending_in(more, summary)
    return with_metrics(function(lines)
      return lines .. more
    end, summary)
  end
  local function refusal(...)
    local ok, problem = pcall(report.read, { ... })
    assert.is_false(ok)
    return problem
  end

  it("takes what a killed run left", function()
    for _, torn in ipairs { "", '{"step":4,"lo', "\0\0\0" } do
      local findings = report.read { ending_in(torn, false) }
      assert.are.same({ 3, 3000 }, { findings.results[1].steps, findings.results[1].payload_bytes })
      expect.mentions(terminal(findings), "interrupted after step 3")
    end
    assert.are.equal(0, report.read({ runs.write { steps = 0, summary = false } }).results[1].steps)
  end)

  it("takes a byte order mark, CRLF, blank lines and no last newline", function()
    local folder = with_metrics(function(lines)
      return "\239\187\191" .. lines:gsub("\n", "\r\n\r\n"):sub(1, -5)
    end)
    assert.are.equal(3000, report.read({ folder }).results[1].payload_bytes)
  end)

  it("names the file and line of any other damage", function()
    for more, message in pairs {
      ['{"step":4,"lo'] = "this is not a JSON object",
      ["[1]\n"] = "this is not a JSON object",
      ['{"step":3}\n'] = "step 3 comes after step 3",
      ['{"step":"4"}\n'] = "step must be a whole number",
      ['{"step":4,"loss":"low"}\n'] = "loss must be a number",
      ['{"step":4,"loss":1,"step_ms":-1}\n'] = "step_ms must be a number of 0 or more",
      ['{"step":4,"loss":1,"step_ms":1}\n'] = "payload_bytes must be",
    } do
      expect.mentions(refusal(ending_in(more)), "/metrics.jsonl:4: " .. message)
    end
    expect.mentions(refusal(ending_in('{"st\n{"step":5}', false)), "/metrics.jsonl:4: ")
    expect.mentions(
      refusal(ending_in("", { steps = 5 })),
      "/metrics.jsonl:4: it ends at step 3, but summary.json counts 5"
    )
    for name, case in pairs {
      ["summary.json"] = { '{\n"steps": 3,\n"loss" 1}', ":3: this is not a JSON object" },
      ["run.json"] = { '{"hook": 4}', ": hook must be a string, not 4" },
      ["comparison.json"] = { '{"runs": [{"folder": "../elsewhere"}]}', ": folder must be a name such as" },
    } do
      local folder = runs.write { steps = 1 }
      process.write(folder .. "/" .. name, case[1])
      expect.mentions(refusal(folder), name .. case[2])
    end
  end)

  it("refuses a folder that is missing, holds no run, or is given twice", function()
    local empty, run = process.folder(), runs.write { steps = 1 }
    expect.mentions(refusal(empty .. "/none"), "/none: there is no such folder")
    expect.mentions(refusal(empty), "it has no metrics.jsonl")
    expect.mentions(refusal(run, run .. "/."), "given twice")
  end)
end)
