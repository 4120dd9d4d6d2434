local csv = require "ddprt.report.csv"
local expect = require "spec.support.expect"
local folders = require "ddprt.ffi.folders"
local jobs = require "spec.support.jobs"
local latex = require "ddprt.report.latex"
local markdown = require "ddprt.report.markdown"
local process = require "spec.support.process"
local report = require "ddprt.report"
local runs = require "spec.report.runs"
local terminal = require "ddprt.report.terminal"

local function named(name)
  return report.read { runs.comparison { { method = name } } }
end

describe("the table's other forms", function()
  it("give a spreadsheet no formula", function()
    for name, field in pairs {
      ["=1+1"] = [["'=1+1"]],
      ["+x"] = [["'+x"]],
      ["\t-x"] = [["' -x"]],
      ["@x"] = [["'@x"]],
      ["＝x"] = [["'＝x"]],
      ["a;=x"] = [["a;'=x"]],
      ['f{a="x",\nb=-1}'] = [["f{a=""x"", b=-1}"]],
    } do
      expect.mentions(csv(named(name)), "\r\n" .. field .. ",")
    end
  end)

  it("give CSV every digit, under the JSON's names", function()
    local rows = { { method = "a", summary = { test_loss = -1.23456789 }, swept = { { "p", 4 } } }, { method = "b" } }
    local lines = {}
    for line in csv(report.read { runs.comparison(rows) }):gsub('"[^"]*"', "text"):gmatch "(.-)\r\n" do
      local fields, column = {}, 0
      for field in (line .. ","):gmatch "(.-)," do
        column = column + 1
        fields[lines[1] and lines[1][column] or column] = field
      end
      table.insert(lines, fields)
    end
    assert.are.same({ 3, "-1.23456789", "4" }, { #lines, lines[2].test_loss, lines[2].swept_p })
    assert.are.same({ "b", "", "20000" }, { lines[3].name, lines[3].test_loss, lines[3].link_bytes })
  end)

  it("keep a name as text in Markdown and LaTeX", function()
    expect.mentions(markdown(named "`<b>|*$x$*"), "\n| `` `<b>\\|*$x$* `` | ")
    expect.mentions(
      latex(named "\\x{_}%&--é数"),
      "\n\\texttt{\\symbol{92}x\\symbol{123}\\symbol{95}\\symbol{125}\\symbol{37}\\symbol{38}-{}-{}é"
        .. "\\ifdefined\\Umathchar 数\\else[U+6570]\\fi{}} & "
    )
  end)

  it("give a spread in its figure's unit", function()
    local function seed(step_ms, test_loss)
      return { summary = { test_loss = test_loss }, metrics = { step_ms = step_ms } }
    end
    local findings = report.read { runs.comparison { { method = "a", seeds = { seed(1400, 2), seed(1600, 2.0001) } } } }
    expect.mentions(markdown(findings), "| 1.50 s ± 0.14 |", "| 2.000 ± 0.00007 |")
  end)

  it("fit a terminal, with every column", function()
    local function seed(size)
      local summary = { test_loss = size, test_accuracy = 1 / size, test_perplexity = size, payload_bytes = size * 1e7 }
      return { summary = summary, metrics = { step_ms = size, link_bytes = size * 1e6, loss = size } }
    end
    local rows = { { method = "powersgd{rank=4, warmup=10}", seeds = { seed(3), seed(4) } }, { method = "b" } }
    local printed = terminal(report.read({ runs.comparison(rows) }, { networks = { "100mbit", "10gbit" } }))
    for line in printed:gmatch "[^\n]+" do
      assert(#line <= 120 or line:find "^%*", line)
    end
    expect.mentions(printed, "test accuracy", "on the link", "beats the first", "at 10 Gbit/s")
  end)
end)

describe("the files beside the page", function()
  local function publish(run, out, ...)
    return process.expect_success(process.ddprt { "report", run, "--out", out, ... })
  end

  it("take its name, and each plot a name of its own", function()
    local out, metrics = process.folder(), { ["../up"] = 1, Up = 2, ["数"] = 3 }
    publish(runs.write { steps = 3, metrics = metrics }, out .. "/v1.2.html")
    local names = { ".v1.2.checksums", "v1.2-plots", "v1.2.csv", "v1.2.html", "v1.2.md", "v1.2.tex" }
    assert.are.same(names, folders.list(out))
    assert.are.same(
      { "Up-2.svg", "loss-bytes.svg", "loss-seconds.svg", "loss-steps.svg", "metric.svg", "step_ms.svg", "up.svg" },
      folders.list(out .. "/v1.2-plots")
    )
  end)

  it("are replaced, or removed when stale, but never one that is not as it was written", function()
    local out = process.folder()
    local plots = out .. "/report-plots/"
    process.write(out .. "/report.tex", "my paper")
    expect.mentions(
      publish(runs.write { steps = 3, metrics = { old = 1, kept = 1 } }, out).stderr,
      "report.tex was not"
    )
    process.write(out .. "/report.md", "edited")
    process.write(plots .. "kept.svg", "edited")
    process.write(plots .. "copy.svg", process.read(plots .. "old.svg"))
    local result = publish(runs.write { steps = 3, hook = "second" }, out, "--overwrite")
    expect.mentions(result.stderr, "report.tex was not written", "report.md was not written")
    assert.are.same({ "my paper", "edited" }, { process.read(out .. "/report.tex"), process.read(out .. "/report.md") })
    expect.mentions(
      process.read(out .. "/report.csv") .. process.read(plots .. "loss-steps.svg"),
      "\nsecond,",
      ">second<"
    )
    assert.are.same(
      { "copy.svg", "kept.svg", "loss-bytes.svg", "loss-seconds.svg", "loss-steps.svg", "step_ms.svg" },
      folders.list(plots)
    )
  end)

  it("go with the run that they were of", function()
    local out, job = process.folder(), jobs.small()
    process.summary { "train", job, "--threads", 1, "--out", out }
    assert.is_nil(process.summary({ "report", out }).results[1].test_perplexity)
    expect.mentions(table.concat(folders.list(out), " "), "report.csv")
    process.summary { "train", job, "--threads", 1, "--out", out, "--overwrite" }
    assert.is_nil(table.concat(folders.list(out), " "):find "report")
  end)
end)
