local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function compare(job, out, ...)
  return process.ddprt { "compare", job, "--threads", 1, "--out", out, ... }
end

local function results_of(result)
  return assert(dkjson.decode(result.stdout), result.stderr).results
end

local function exists(path)
  return process.execute({ "test", "-e", path }).code == 0
end

describe("ddprt compare", function()
  it("gives each run what `train` would get from the same flags, and `report` says the same", function()
    local job, out, alone = jobs.small(), process.folder() .. "/it's $(here)", process.folder()
    local flags =
      { "-n", 2, "--threads", 1, "--steps", 9, "--seed", 5, "--set", "lr=0.3", "--set=batch=4", "--no-check" }
    local hook = "(function() print 'noise'; return fp16 end)()"
    local results = process.summary(
      { "compare", job, "--out", out, "--hook", "allreduce", "--hook", hook },
      { flags = flags }
    ).results
    local summary = process.summary({ "train", job, "--out", alone, "--hook", "fp16" }, { flags = flags })
    assert.are.same(
      jobs.column(jobs.metrics(alone), "loss"),
      jobs.column(jobs.metrics(results[2].runs[1].folder), "loss")
    )
    assert.are.same({ hook, 9, summary.test_accuracy }, { results[2].name, results[2].steps, results[2].test_accuracy })
    assert.are.same({ 9 * 643 * 4, summary.payload_bytes }, { results[1].payload_bytes, results[2].payload_bytes })
    local html = process.read(out .. "/report.html")
    os.remove(out .. "/report.html")
    assert.are.same(results, process.summary({ "report", out .. "/" }).results)
    assert.are.equal(html, process.read(out .. "/report.html"))
    local loose = process.summary({ "report", alone }).results[1]
    assert.are.same({ "fp16", 5 }, { loose.name, loose.runs[1].seed })
  end)

  it("is pointed to, as a trace is, when the folder above it is given", function()
    local above = process.folder()
    assert.is_nil(process.ddprt({ "report", above }).stderr:find "It holds some")
    process.expect_success(compare(jobs.small(), above .. "/c", "--steps", 1, "--record", 1, "--hook", "fp16"))
    expect.failure(process.ddprt { "report", above }, "It holds some: name those")
    local run = above .. "/c/1-fp16"
    expect.failure(process.ddprt { "replay", run .. "/" }, ("did you mean %s/trace?"):format(run))
  end)

  it("points out that runs have one rank, unless that was asked for", function()
    local function is_pointed_out(...)
      local result =
        process.expect_success(compare(jobs.small(), process.folder(), "--steps", 1, "--hook", "fp16", ...))
      return result.stderr:find "with no %-n, each run has one rank" ~= nil
    end
    assert.are.same({ true, false, false }, { is_pointed_out(), is_pointed_out("-n", 1), is_pointed_out "--sweep=n=1" })
  end)

  it("runs every hook under every policy, for each seed", function()
    local hooks, policies =
      { "--hook", "noop", "--hook", "bf16" }, { "--policy", "every_step", "--policy", "local_sgd" }
    local flags = { "--json", "--seeds", 2, "--seed", 3, hooks[1], hooks[2], hooks[3], hooks[4], unpack(policies) }
    local results = results_of(process.expect_success(compare(jobs.small(), process.folder(), unpack(flags))))
    assert.are.same(
      { "noop + every_step", "bf16 + every_step", "noop + local_sgd", "bf16 + local_sgd" },
      jobs.column(results, "name")
    )
    assert.are.same({ 3, 4 }, jobs.column(results[4].runs, "seed"))
    assert.is_true(results[4].loss_sd > 0)
  end)

  it("finds a mistake before the first run", function()
    local job, out = jobs.small(), process.folder() .. "/out"
    expect.failure(compare(job, out, "--hook", "fp16", "--hook", "powersgd{rnak=2}"), "did you mean 'rank'?")
    expect.failure(compare(job, out, "--policy", "every_step", "--policy", "missing.lua"), "cannot read missing.lua")
    expect.failure(compare(process.file("job.lua", "return {"), out), "job.lua:1:")
    expect.failure(compare(job, out, "--steps", "many"), "--steps must be a whole number")
    expect.failure(compare(job, out, "--watch"), "compare cannot --watch")
    assert.is_false(exists(out))
  end)

  it("goes on after a run that fails, and says why it did", function()
    local out, failing = process.folder(), "function(bucket) assert(bucket:step() < 4, '<oops>') end"
    local result = compare(jobs.small(), out, "--hook", failing, "--hook", "fp16", "--target-loss", 99)
    assert.are.equal(1, result.code)
    expect.mentions(result.stdout, "time to loss 99", "failed after step 3: ", "<oops>")
    assert.is_truthy(result.stdout:find "\nfp16 +%d+%.%d%d%% ")
    expect.mentions(process.read(out .. "/report.html"), "failed after step 3: ", "&lt;oops&gt;")
  end)

  it("shows no figures for a hook that was never called", function()
    local job = jobs.small()
    local out, words = process.folder(), { "--policy", "{ on_gradients = function() end }", "--hook", "topk", "--json" }
    for _, more in ipairs { "--json", "--resume" } do
      local result = compare(job, out, more, unpack(words))
      local row = results_of(result)[1]
      assert.are.same({ 1, "failed", 0 }, { result.code, row.runs[1].state, row.steps })
      assert.is_nil(row.loss or row.payload_bytes or row.mean_step_ms)
      expect.mentions(row.runs[1].error, "--hook was never called")
    end
  end)

  it("does not train over the model of a run that failed at its end", function()
    local job, out = jobs.small 'after = function() error "too late" end', process.folder()
    expect.mentions(compare(job, out).stdout, "too late")
    local result = compare(job, out, "--resume")
    assert.are.equal(1, result.code)
    expect.mentions(result.stderr, "to run it again, delete " .. out .. "/1-job")
    assert.is_true(exists(out .. "/1-job/model.safetensors"))
  end)

  it("replaces an earlier comparison only when told to, and then nothing else", function()
    local job, out = jobs.small(), process.folder()
    process.write(out .. "/notes.txt", "mine")
    process.expect_success(compare(job, out, "--hook", "fp16", "--hook", "topk", "--resume", "--timeline", "t.json"))
    process.write(out .. "/2-topk/notes.txt", "mine")
    local html = process.read(out .. "/report.html")
    expect.failure(compare(job, out, "--hook", "bf16"), "already has comparison.json", "--overwrite")
    expect.failure(compare(job, out, "--hook", "bf61", "--overwrite"), "no built-in 'bf61'")
    assert.are.equal(html, process.read(out .. "/report.html"))
    process.expect_success(compare(job, out, "--hook", "bf16", "--overwrite"))
    assert.are.same(
      { false, true, true },
      { exists(out .. "/1-fp16"), exists(out .. "/1-bf16"), exists(out .. "/notes.txt") }
    )
    assert.are.equal("notes.txt\n", process.execute({ "ls", "-A", out .. "/2-topk" }).stdout)
    expect.failure(process.ddprt { "train", job, "--out", out, "--overwrite" }, "holds a comparison")
  end)

  it("gives comparisons that start together a folder each, and refuses one that is in use", function()
    local folder, job = process.folder(), jobs.small()
    local script = 'for h in fp16 bf16 topk; do "$0" compare "$1" --threads 1 --hook $h & done; wait'
    process.execute { "env", "-C", folder, "sh", "-c", script, process.executable, job }
    local names = {}
    for number = 1, 3 do
      names[number] = process.summary({ "report", folder .. "/runs/compare-" .. number }).results[1].name
    end
    table.sort(names)
    assert.are.same({ "bf16", "fp16", "topk" }, names)
    local out = folder .. "/runs/compare-1"
    local unlock = assert(require("ddprt.ffi.folders").lock(out .. "/.lock"))
    expect.failure(compare(job, out, "--overwrite"), "another job is using " .. out)
    unlock()
  end)

  it("takes a --set that only one of the hooks reads, but not one that none does", function()
    local job, early = jobs.small(), "topk{ratio=ddprt.args.ratio}"
    local late = "function(b) b:comm():allreduce(b:buffer(), 'mean'):mul(ddprt.args.scale) end"
    local words = { "--hook", "fp16", "--hook", early, "--hook", late, "--set", "ratio=0.5", "--set", "scale=1" }
    process.expect_success(compare(job, process.folder(), unpack(words)))
    local result = compare(job, process.folder(), "--hook", late, "--set", "scale=1", "--set", "scael=1")
    assert.are.equal(1, result.code)
    expect.mentions(result.stdout, "--set 'scael' does nothing")
  end)

  it("keeps to its own folder when that is moved, and fails", function()
    local out = process.folder() .. "/out"
    local mover = ("{ on_start = function() os.rename(%q, %q) end }"):format(out, out .. "-old")
    local result = compare(jobs.small(), out, "--policy", mover, "--policy", "local_sgd")
    assert.are.equal(1, result.code)
    expect.mentions(result.stderr, out .. " was moved")
    assert.is_false(exists(out))
    assert.are.same({ 12, 12 }, jobs.column(process.summary({ "report", out .. "-old" }).results, "steps"))
  end)

  it("has its page replaced by `report`, which leaves any other file alone", function()
    local out, mine = process.folder(), process.file("index.html", "<p>mine")
    process.expect_success(compare(jobs.small(), out))
    process.summary { "report", out }
    expect.failure(process.ddprt { "report", out, "--out", mine }, "is not a report", "--overwrite")
    assert.are.equal("<p>mine", process.read(mine))
    process.summary { "report", out, "--out", mine, "--overwrite" }
    assert.are.equal(process.read(out .. "/report.html"), process.read(mine))
  end)

  it("resumes to another length, but passes off no old steps as those of other options or edited code", function()
    local job, out, hook = jobs.small(), process.folder(), process.file("mine.lua", "return ddprt.hooks.fp16()")
    local function resume(...)
      return compare(job, out, "--resume", "--json", "--hook", hook, ...)
    end
    process.expect_success(resume("--set", "lr=0.1"))
    expect.failure(resume("--set", "lr=0.2"), "cannot change how the runs train", "had --set lr=0.1")
    expect.failure(resume("--set", "lr=0.1", "-n", 2), "this command has --set lr=0.1 --threads 1 -n 2")
    expect.failure(resume("--set", "lr=0.1", "--link", "1gbit"), "cannot change how the runs train")
    assert.are.equal(15, results_of(resume("--steps", 15, "--set=lr=0.1"))[1].steps)
    process.write(hook, "return ddprt.hooks.bf16()")
    expect.failure(resume("--steps", 15, "--set=lr=0.1"), "1-mine has been edited since it finished")
    process.execute { "rm", "-r", out .. "/1-mine" }
    process.expect_success(resume("--steps", 15, "--set=lr=0.1"))
  end)

  it("keeps finished runs that have no checkpoint, whatever --resume changes", function()
    local job, out = jobs.small(), process.folder()
    local first = results_of(compare(job, out, "--json", "--hook", "fp16"))
    assert.are.same(first, results_of(compare(job, out, "--json", "--hook", "fp16", "--resume", "--timeout", 99)))
    expect.failure(compare(job, out, "--hook", "fp16", "--resume", "--steps", 20), "1-fp16 has no checkpoint")
    assert.are.same(first, process.summary({ "report", out }).results)
    -- As if `compare` had been killed while the run went on to its end.
    local path = out .. "/comparison.json"
    process.write(path, (process.read(path):gsub('"finished"', '"not started"')))
    assert.are.same(first, results_of(compare(job, out, "--json", "--hook", "fp16", "--resume")))
  end)

  it("counts from seed 0 for --seeds 1 too", function()
    assert.are.equal(
      0,
      results_of(compare(jobs.small "seed = 7", process.folder(), "--json", "--seeds", 1))[1].runs[1].seed
    )
  end)

  it("reports what finished after Ctrl-C, and resumes with the rest", function()
    local job, out = jobs.small "steps = 1e9", process.folder()
    local short = process.file("short.lua", "return { on_step = function(run) run.stop() end }")
    local long = process.file("long.lua", "return {}")
    local flags = { "--json", "--policy", short, "--policy", long, "--policy", short }
    local script = [[
      metrics=$1; shift
      env --default-signal=INT "$@" & pid=$!
      until [ -s "$metrics" ]; do sleep 0.05; done
      kill -INT $pid; wait $pid]]
    local command = { process.executable, "compare", job, "--threads", 1, "--out", out, unpack(flags) }
    local result = process.execute { "sh", "-c", script, "sh", out .. "/2-long/metrics.jsonl", unpack(command) }
    local function states(ended)
      local found = {}
      for index, each in ipairs(results_of(ended)) do
        found[index] = each.runs[1].state
      end
      return found
    end
    assert.are.same({ 130, { "finished", "interrupted", "not started" } }, { result.code, states(result) })
    assert.is_true(exists(out .. "/report.html"))

    expect.failure(compare(job, out, "--resume", "--policy", long), "other hooks, policies or seeds")
    process.write(long, process.read(short))
    local resumed = compare(job, out, "--resume", unpack(flags))
    assert.are.same({ 0, { "finished", "finished", "finished" } }, { resumed.code, states(resumed) })
    assert.is_nil(resumed.stderr:find "%[1/3%]")
  end)
end)
