--- Nothing on the command line is ignored.
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function run(source, ...)
  return process.ddprt { "run", process.file("script.lua", source), ... }
end

describe("--set", function()
  it("reads other languages' words for true, false and nothing, and text in quotes", function()
    local given =
      { "False", "FALSE", "True", "None", "nil", "null", "NULL", '"None"', '"no"', '"007"', '"hi"', "1e3", "" }
    local flags = {}
    for index, value in ipairs(given) do
      flags[index] = ("--set=v%d=%s"):format(index, value)
    end
    local source = "for i = 1, %d do local v = ddprt.args['v' .. i]; io.write(type(v), ' ', tostring(v), '|') end"
    assert.are.equal(
      "boolean false|boolean false|boolean true|nil nil|nil nil|nil nil|nil nil|"
        .. 'string None|string no|string 007|string "hi"|number 1000|string |',
      process.expect_success(run(source:format(#given), unpack(flags))).stdout
    )
  end)

  it("refuses a word that would be true though it says no, and one name twice", function()
    for _, word in ipairs { "no", "Off", "none" } do
      expect.failure(run("return ddprt.args.x", "--set", "x=" .. word), "write false or nil", '"' .. word .. '"')
    end
    expect.failure(run("return ddprt.args.x", "--set", "x=1", "--set", "x=2"), "--set gives 'x' twice")
  end)

  it("warns of a name that no file mentions before the first step, and refuses it at the end", function()
    local out = process.folder()
    local job = jobs.small "hook = ddprt.hooks.warmup(2, function(b) b:comm():allreduce(b:buffer(), 'mean') end)"
    local result =
      process.ddprt { "train", "-n", 2, job, "--set", "lrr=1", "--set", "lr=0.01", "--set", "x=None", "--out", out }
    expect.failure(result, "--set 'lrr', 'x' does nothing")
    assert.is_truthy(result.stderr:find "no script mentions %-%-set 'lrr', 'x' so far.*step 1", result.stderr)
    local bench = process.ddprt { "bench", "--shapes", jobs.small(), "--steps", 1, "--set", "rank=2" }
    expect.failure(bench, "--set 'rank' does nothing")
  end)

  it("waits for a computed name, and for a file that is loaded late", function()
    local late = process.file("late.lua", "return ddprt.args.late")
    local job = jobs.small(("after = function() print(ddprt.args['width' .. 2], dofile %q) end"):format(late))
    local result = process.ddprt { "train", job, "--set", "width2=7", "--set", "late=8" }
    assert.are.equal("7\t8\n", process.expect_success(result).stdout)
  end)

  it("waits for a name that is read late, in a module too", function()
    local folder = process.folder()
    process.write(folder .. "/late.lua", "local args = ddprt.args return function() return args['second'] end")
    local source =
      "local job, late = dofile %q, require 'late' function job.after() late(ddprt.args.first) end return job"
    process.write(folder .. "/job.lua", source:format(jobs.small()))
    process.expect_success(process.ddprt { "train", folder .. "/job.lua", "--set", "first=1", "--set", "second=2" })
  end)

  it("fails after the run's files and JSON, if only then it is known that nothing read a name", function()
    local out, job = process.folder(), jobs.small "after = function() return ddprt.args.x and ddprt.args.y end"
    local result = process.ddprt { "train", "-n", 2, job, "--set", "y=1", "--out", out, "--json" }
    expect.failure(result, "--set 'y' does nothing")
    assert.are.equal(process.read(out .. "/summary.json"), result.stdout)
    assert.is_truthy(jobs.read_tensors(out .. "/model.safetensors")["0.weight"])
  end)

  it("counts a name that one rank read, or that a resumed run is past", function()
    process.expect_success(run("if ddprt.world().rank == 1 then return ddprt.args.x end", "-n", 2, "--set", "x=1"))
    local job, out = jobs.small "lr = function(step) return step < 3 and ddprt.args.first or 0.1 end", process.folder()
    for _, steps in ipairs { 4, 6 } do
      process.summary { "train", job, "--set", "first=0.01", "--out", out, "--resume", "--steps", steps }
    end
  end)
end)

describe("an option", function()
  local job = jobs.small()

  it("may not be given two values", function()
    local result = process.ddprt { "train", job, "--hook", "fp16", "--hook", "topk" }
    expect.failure(result, "--hook is given twice, as 'fp16' and 'topk'", "ddprt compare")
    assert.are.equal(2, result.code)
    expect.failure(process.ddprt { "train", job, "-n", 1, "--ranks", 2 }, "-n is given twice")
    expect.failure(process.ddprt { "train", job, "--resume", "--overwrite" }, "not both")
    assert.are.equal(2, process.summary({ "train", job, "--steps", 2, "--steps", 2 }).steps)
  end)

  it("may not hold a list of hooks or policies", function()
    expect.failure(process.ddprt { "train", job, "--hook", "fp16,bf16" }, "this is a list, and --hook takes one")
    expect.failure(process.ddprt { "train", job, "--policy", "every_step, local_sgd{}" }, "--policy takes one")
  end)

  it("is checked too in a script that leaves by os.exit", function()
    expect.failure(run("os.exit(0)", "--hook", "fp16"), "--hook did nothing")
    local source = ("ddprt.train(dofile %q) if ddprt.world().rank == 1 then os.exit() end"):format(job)
    process.expect_success(run(source, "-n", 2, "--set", "lr=0.01"))
    expect.failure(run(source .. " os.exit()", "-n", 2, "--set", "lrr=0.01"), "--set 'lrr' does nothing")
  end)

  it("needs a job to apply to", function()
    local file = "examples/hooks/random_k.lua"
    for _, words in ipairs {
      { "--hook", file },
      { "--policy", "local_sgd" },
      { "--bucket-mb", 1 },
      { "--measure-error", 1 },
      { "--watch" },
      { "--out", process.folder() },
      { "--resume" },
    } do
      expect.failure(run("local x", unpack(words)), words[1] .. " did nothing", "ddprt.train")
    end
  end)

  it("needs a folder to apply to", function()
    expect.failure(process.ddprt { "train", job, "--overwrite" }, "--overwrite needs --out")
    expect.failure(process.ddprt { "train", job, "--keep-checkpoints", 2 }, "--keep-checkpoints needs --out")
    expect.failure(process.ddprt { "compare", job, "--overwrite" }, "--overwrite needs --out")
    expect.failure(run(("ddprt.train(dofile %q)"):format(job), "--overwrite"), "--overwrite needs --out")
  end)
end)

describe("ddprt run", function()
  it("sends a job file to train, but not a script that has trained its job", function()
    expect.failure(
      process.ddprt { "run", "-n", 2, jobs.small() },
      "job.lua:5: this file returns a job",
      "use `ddprt train`"
    )
    process.expect_success(run(("local job = dofile %q; ddprt.train(job); return job"):format(jobs.small())))
  end)
end)
