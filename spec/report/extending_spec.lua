local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local sweeps = require "spec.report.sweeps"

describe("ddprt compare --resume", function()
  it("takes more values, rows, names and seeds anywhere, and repeats no run", function()
    local job, out = jobs.small(), process.folder()
    local first = sweeps.run(job, out, "--hook=topk{ratio=$r}", "--sweep=r=0.5")
    local words = { "--hook=quantize{bits=$b}", "--hook=topk{ratio=$r}", "--sweep=r=0.2,5e-1", "--sweep=b=4" }
    local second = sweeps.run(job, out, "--resume", "--seeds=2", unpack(words))
    assert.are.same({ "quantize{bits=4}", "topk{ratio=0.2}", "topk{ratio=5e-1}" }, second.names)
    assert.are.same({
      "1-quantize-bits-4-seed0",
      "2-topk-ratio-0_2-seed0",
      "1-quantize-bits-4-seed1",
      "2-topk-ratio-0_2-seed1",
      "3-topk-ratio-5e-1-seed1",
    }, second.started)
    local before, after = first.rows[1].runs[1], second.rows[3].runs[1]
    assert.are.same({ before.folder, before.seconds }, { after.folder, after.seconds })
    assert.are.same({ 2, 2, 2 }, jobs.column(second.rows, "seeds"))
    expect.failure(sweeps.try(job, out, "--resume", "--seeds=1", unpack(words)), "policies or seeds", "-seed1")
  end)

  it("keeps the runs of a value that is dropped, until it is swept again or --overwrite is given", function()
    local job, out = jobs.small(), process.folder()
    local first = sweeps.run(job, out, "--sweep=lr=0.1,0.2")
    local fewer = sweeps.run(job, out, "--resume", "--sweep=lr=0.2")
    assert.are.same({ { job .. ", lr=0.2" }, {} }, { fewer.names, fewer.started })
    expect.mentions(fewer.stderr, "1-job-lr-0_1 is not in the table")
    assert.are.same(fewer.rows, process.summary({ "report", out }).results)
    local again = sweeps.run(job, out, "--resume", "--sweep=lr=0.1,0.2")
    assert.are.same({ first.rows, {} }, { again.rows, again.started })
    sweeps.run(job, out, "--resume", "--sweep=lr=0.2")
    sweeps.run(job, out, "--overwrite", "--sweep=lr=0.3")
    assert.are.equal(1, process.execute({ "test", "-e", out .. "/1-job-lr-0_1" }).code)
  end)

  it("lets a row that failed be dropped", function()
    local job, out = jobs.small(), process.folder()
    assert.are.equal(1, sweeps.try(job, out, "--hook=function() error 'no' end", "--hook=fp16").code)
    local result = sweeps.run(job, out, "--resume", "--hook=fp16")
    assert.are.same({ { "fp16" }, {} }, { result.names, result.started })
  end)

  it("does not let a run that read a name before it was swept stand for its values", function()
    local job, out = jobs.small(), process.folder()
    sweeps.run(job, out)
    assert.are.same({ "1-job-lr-0_3" }, sweeps.run(job, out, "--resume", "--sweep=lr=0.3,nil").started)
  end)

  it("brings a run that returns to the length and the code of the others", function()
    local job, out = jobs.small(), process.folder()
    local function resume(steps, values)
      local words = { "compare", job, "--threads=1", "--out", out, "--resume", "--json", "--steps", steps }
      return sweeps.read(process.ddprt(words, { flags = { "--sweep=lr=" .. values } }))
    end
    process.expect_success(resume(2, "0.1,0.2"))
    process.expect_success(resume(3, "0.2"))
    local result = resume(3, "0.1,0.2")
    assert.are.same({ { 3, 3 }, { "1-job-lr-0_1" } }, { jobs.column(result.rows, "steps"), result.started })
    process.write(job, process.read(job) .. "\n")
    process.expect_success(resume(3, "0.3"))
    expect.failure(resume(3, "0.3,0.1"), "1-job-lr-0_1 has been edited")
  end)

  it("puts no run of the old length in a mean, if it is stopped while it makes them longer", function()
    local body = [[return { on_step = function(run)
      if run.step == 4 then os.execute "kill -KILL $COMPARE $PPID" end
    end }]]
    local job, out, policy = jobs.small(), process.folder(), process.file("late.lua", body)
    local words = { "compare", job, "--threads=1", "--out", out, "--resume", "--seeds=2", "--policy=every_step" }
    process.expect_success(process.ddprt(words, { flags = { "--steps=2" } }))
    local command = { "sh", "-c", 'export COMPARE=$$; exec "$@" --steps=6', "sh", process.executable, unpack(words) }
    table.insert(command, "--policy=" .. policy)
    assert.are.equal(137, process.execute(command).code)
    local row = process.summary({ "report", out }).results[1]
    assert.are.same({ 6, 1, { "finished", "interrupted" } }, { row.steps, row.seeds, jobs.column(row.runs, "state") })
  end)

  it("remembers what a run read before it was killed, though the resumed run is past that step", function()
    local body = [[return { on_step = function(run)
      if run.step == 1 then run.log("x", ddprt.args.x) end
      if run.step == 3 and os.getenv "COMPARE" then os.execute "kill -KILL $COMPARE $PPID" end
    end }]]
    local job, out, policy = jobs.small(), process.folder(), process.file("late.lua", body)
    local words = { "--resume", "--checkpoint-every=1", "--policy", policy, "--sweep=x=1,2" }
    local command = { process.executable, "compare", job, "--threads=1", "--steps=4", "--out", out, unpack(words) }
    local killed = process.execute { "sh", "-c", 'export COMPARE=$$; exec "$@"', "sh", unpack(command) }
    assert.are.equal(137, killed.code)
    process.execute { "flock", out .. "/1-late/.lock", "true" }
    local result = sweeps.run(job, out, unpack(words))
    assert.are.same({ policy .. ", x=1", policy .. ", x=2" }, result.names)
    expect.mentions(result.stderr, "resum")
  end)

  describe("of a comparison that the first release stored", function()
    local folder

    local function ddprt(...)
      return sweeps.read(process.expect_success(process.execute { "env", "-C", folder, process.executable, ... }))
    end

    local function resume(...)
      local hooks = { "--hook=fp16", "--hook=topk{ratio=0.5}", "--hook=bf16", ... }
      return ddprt("compare", "job.lua", "-n", 2, "--threads=1", "--out=out", "--resume", "--json", unpack(hooks))
    end

    before_each(function()
      folder = process.folder() .. "/copy"
      process.expect_success(process.execute { "cp", "-r", process.root .. "/spec/fixtures/compare-v1", folder })
    end)

    it("reports it, finishes it, and extends it with a sweep", function()
      local before, states = ddprt("report", "out", "--json"), {}
      for index, row in ipairs(before.rows) do
        states[index] = row.runs[1].state
      end
      assert.are.same({ "finished", "interrupted", "not started" }, states)
      local after = resume("--hook=topk{ratio=$r}", "--sweep=r=0.2")
      assert.are.same({ "2-topk-ratio-0-5", "3-bf16", "4-topk-ratio-0_2" }, after.started)
      assert.are.same({ 6, 6, 6, 6 }, jobs.column(after.rows, "steps"))
      assert.are.same(before.rows[1].loss, after.rows[1].loss)
      local stored = jobs.metrics(process.root .. "/spec/fixtures/compare-v1/out/2-topk-ratio-0-5")
      assert.are.same(stored[1], jobs.metrics(folder .. "/out/2-topk-ratio-0-5")[1])
    end)

    it("takes none of its runs for a value of a name that the job reads", function()
      local result = resume "--sweep=lr=0.3"
      assert.are.equal(3, #result.started)
      expect.mentions(result.stderr, "out/1-fp16 is not in the table")
    end)
  end)
end)
