--- No finished work in `--out` is lost, and no two jobs write to one folder.
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train(job, out, ...)
  return process.ddprt { "train", job, "--threads", 1, "--out", out, ... }
end

--- The checksum of each file under a folder, but for the lock.
local function contents(folder)
  local script = 'cd "$0" && find . -type f ! -name .lock -exec md5sum {} + | sort -k 2'
  return process.expect_success(process.execute { "sh", "-c", script, folder }).stdout
end

local function names(folder)
  return (contents(folder):gsub("%x+  %./", ""):gsub("tfevents[^\n]*", "*"):gsub("\n", " "))
end

local function steps_in(folder)
  return dkjson.decode(process.read(folder .. "/summary.json")).steps
end

local function finished(...)
  local out = process.folder()
  process.expect_success(train(jobs.small(), out, ...))
  return out
end

--- A job that runs some code before step 5.
local function job_with(code)
  return jobs.small(
    ("lr = function(step) if step == 5 and ddprt.world().rank == 0 then %s end return 0.1 end"):format(code)
  )
end

local FAILING = 'error "it fails"'

describe("--out", function()
  it("refuses a finished run, and changes nothing", function()
    local out = finished()
    local before = contents(out)
    expect.failure(train(jobs.small(), out, "-n", 2), out .. " holds a finished run", "--overwrite")
    expect.failure(train(jobs.small(), out, "--resume"), "a finished run that has no checkpoint")
    local dying = 'if require("ddprt.ffi.job").restarts == 0 then os.execute "kill -9 $PPID" end return dofile %q'
    local restarted = train(process.file("job.lua", dying:format(jobs.small())), out, "--max-restarts", 1)
    expect.mentions(restarted.stderr, "restart 1 of 1", "holds a finished run")
    assert.are.equal(before, contents(out))
  end)

  it("refuses files of a run's names that no run wrote", function()
    for _, name in ipairs { "model.safetensors", "summary.json", "metrics.jsonl", "run.json" } do
      local out = process.folder()
      process.write(out .. "/" .. name, "{}")
      expect.failure(train(jobs.small(), out, "--resume"), "holds a " .. name)
      assert.are.same({ name .. " ", "{}" }, { names(out), process.read(out .. "/" .. name) })
    end
  end)

  it("takes the place of a run that failed, unless that would lose its trace", function()
    local out = process.folder()
    expect.failure(train(job_with(FAILING), out, "--record", 2), "it fails")
    expect.failure(train(jobs.small(), out), "holds a trace")
    process.expect_success(train(jobs.small(), out, "--record", 2))
    local all =
      "collectives.jsonl events.out.* metrics.jsonl model.safetensors run.json summary.json trace/rank0.safetensors "
    assert.are.equal(all, names(out))
  end)

  it("leaves someone else's trace alone", function()
    local out = process.folder()
    process.execute { "mkdir", out .. "/trace" }
    process.write(out .. "/trace/rank0.safetensors", jobs.vectors { ["gradients/1/w"] = { 1 } })
    local before = contents(out .. "/trace")
    expect.failure(train(jobs.small(), out, "--record", 1), "holds a trace")
    process.expect_success(train(jobs.small(), out))
    process.expect_success(train(jobs.small(), out, "--overwrite"))
    assert.are.equal(before, contents(out .. "/trace"))
  end)

  it("keeps a finished run's summary through a resume that fails before it takes a step", function()
    local code = 'lr = function() assert(not ddprt.args.fail, "it fails") return 0.1 end'
    local job, out = jobs.small(code), process.folder()
    process.expect_success(train(job, out, "--resume", "--steps", 4))
    expect.failure(train(job, out, "--resume", "--set", "fail=true"), "it fails")
    assert.are.equal(4, steps_in(out))
  end)

  it("drops that summary once the run has gone on", function()
    local job, out = job_with(FAILING), process.folder()
    process.expect_success(train(job, out, "--resume", "--steps", 3))
    expect.failure(train(job, out, "--resume"), "it fails")
    assert.is_nil((io.open(out .. "/summary.json")))
  end)
end)

describe("--overwrite", function()
  it("leaves nothing of the old run beside a new one that fails, and all else", function()
    local out = finished("-n", 2, "--checkpoint-every", 4, "--record", 1)
    process.summary { "report", out }
    process.execute { "cp", "-r", out .. "/checkpoints/step-4", out .. "/checkpoints/step-4.damaged" }
    process.execute { "cp", "-r", out .. "/checkpoints/step-4", out .. "/checkpoints/step-16.partial" }
    for _, name in ipairs { "notes", "checkpoints/step-8/notes", "events.out.tfevents.1.mine" } do
      process.write(out .. "/" .. name, "mine")
    end
    expect.failure(train(job_with(FAILING), out, "--overwrite"), "it fails")
    assert.are.equal(
      "checkpoints/step-8/notes collectives.jsonl events.out.* events.out.* metrics.jsonl notes run.json ",
      names(out)
    )
    assert.are.equal(4, #jobs.metrics(out))
  end)

  it("deletes the model of a run that failed before its summary", function()
    local out = process.folder()
    process.execute { "mkdir", "-p", out .. "/summary.json.partial/in the way" }
    expect.failure(train(jobs.small(), out), "cannot write")
    expect.failure(train(jobs.small(), out), "holds a model.safetensors")
    expect.failure(train(job_with(FAILING), out, "--overwrite"), "it fails")
    assert.are.equal("collectives.jsonl events.out.* metrics.jsonl run.json ", names(out))
  end)

  it("gives the model of an empty folder, wins over the job's resume, and can be the job's key", function()
    local out, wanted = finished("--checkpoint-every", 4, "--seed", 3), process.read(finished() .. "/model.safetensors")
    process.expect_success(train(jobs.small "resume = true", out, "--overwrite"))
    assert.is_true(wanted == process.read(out .. "/model.safetensors"))
    process.expect_success(train(jobs.small "overwrite = true", out, "--steps", 2))
    assert.are.equal(2, steps_in(out))
  end)

  it("keeps a model that no run wrote there, or that the job starts from, until there is a new one", function()
    local own, other = finished(), process.folder()
    local model = process.read(own .. "/model.safetensors")
    process.write(other .. "/model.safetensors", model)
    local tuning = "local job = dofile %q; ddprt.nn.load(job.model, %q); return job"
    for out, job in pairs {
      [own] = process.file("tune.lua", tuning:format(job_with(FAILING), own .. "/./model.safetensors")),
      [other] = job_with(FAILING),
    } do
      for _ = 1, 2 do
        expect.failure(train(job, out, "--overwrite"), "it fails")
        assert.is_true(model == process.read(out .. "/model.safetensors"))
      end
      process.expect_success(train(job, out, "--overwrite", "--steps", 2))
      assert.is_false(model == process.read(out .. "/model.safetensors"))
    end
  end)

  it("does not clear the new run's checkpoints at a restart", function()
    local out = finished("--checkpoint-every", 6)
    local job = job_with 'if require("ddprt.ffi.job").restarts == 0 then os.execute "kill -9 $PPID" end'
    local result = train(job, out, "--overwrite", "--checkpoint-every", 2, "--max-restarts", 1)
    expect.mentions(process.expect_success(result).stderr, "resuming after step 4")
  end)
end)

describe("a script that trains twice", function()
  local function run(second, ...)
    local out = process.folder()
    local source = ([[
local function job(keys)
  local all = dofile %q
  for key, value in pairs(keys) do all[key] = value end
  return all
end
local out = %q
ddprt.train(job { out = out, steps = 3, resume = true })
%s]]):format(jobs.small(), out, second)
    local flags = { ... }
    table.insert(flags, flags[#flags] == "--out" and out or nil)
    return process.ddprt({ "run", process.file("sweep.lua", source), "--threads", 1 }, { flags = flags }), out
  end

  for name, case in pairs {
    ["by --out"] = { "ddprt.train(job { out = out .. '-2' })", "-n", 2, "--out" },
    ["by --out and --overwrite"] = { "ddprt.train(job {})", "--overwrite", "--out" },
    ["by --out and --resume"] = { "ddprt.train(job {})", "--resume", "--out" },
    ["by another spelling"] = { "ddprt.train(job { out = out .. '/.', overwrite = true })" },
    ["by a resume with no step to take"] = { "ddprt.train(job { out = out, resume = true, steps = 3, lr = 1 })" },
  } do
    it("cannot use one folder " .. name, function()
      local result, out = run(unpack(case))
      expect.failure(result, "sweep.lua:8: an earlier job of this script has finished in")
      assert.are.equal(3, steps_in(out))
    end)
  end

  it("cannot take over the checkpoints of a job that failed, by --out", function()
    local source = ("pcall(ddprt.train, dofile %q); ddprt.train(dofile %q)"):format(job_with(FAILING), jobs.small())
    local words = { "run", process.file("sweep.lua", source), "--out", process.folder() }
    local result = process.ddprt(words, { flags = { "--resume", "--checkpoint-every", 2 } })
    expect.failure(result, "an earlier job of this script has started in")
  end)

  it("may extend its run, or move it away first", function()
    local result, out = run "ddprt.train(job { out = out, resume = true, steps = 5 })"
    assert.are.same({ 0, 5 }, { result.code, steps_in(out) })
    result, out = run "os.rename(out, out .. '-old'); ddprt.train(job { out = out })"
    assert.are.same({ 0, 3, 12 }, { result.code, steps_in(out .. "-old"), steps_in(out) })
  end)
end)

describe("a run whose folder goes to another job", function()
  --- The command takes the folder from a run at step 5, and a whole other job then runs in its place.
  local function displaced(command)
    local out = process.folder() .. "/out"
    local second = "env -i PATH=$PATH %s train %s --out $0 --steps 4 --checkpoint-every 2 --seed 5; cp -r $0 $0-copy"
    local script = process.file("other.sh", ("%s; %s"):format(command, second:format(process.executable, jobs.small())))
    local job = job_with(("os.execute %q"):format(('sh -c "$(cat %s)" %s'):format(script, out)))
    local result = train(job, out, "-n", 2, "--checkpoint-every", 3, "--keep-checkpoints", 1)
    assert.are.same({ 4, contents(out .. "-copy") }, { steps_in(out), contents(out) })
    return result, out
  end

  local wanted
  lazy_setup(function()
    wanted = process.read(finished("-n", 2) .. "/model.safetensors")
  end)

  it("follows it when it is moved, and fails to say so", function()
    local result, out = displaced "mv $0 $0-old"
    expect.failure(result, out .. " was moved", "its files are in " .. out .. "-old")
    assert.is_true(wanted == process.read(out .. "-old/model.safetensors"))
    assert.are.same({ 12, 12 }, { steps_in(out .. "-old"), #jobs.metrics(out .. "-old") })
    assert.are.equal("step-12\n", process.execute({ "ls", out .. "-old/checkpoints" }).stdout)
  end)

  it("keeps its model beside it when it is removed", function()
    local result, out = displaced "rm -r $0"
    expect.failure(result, out .. " was removed", out .. ".rescued-1")
    assert.is_true(wanted == process.read(out .. ".rescued-1/model.safetensors"))
  end)
end)

describe("a run that trained fails", function()
  it("if its metrics were deleted", function()
    local out = process.folder()
    expect.failure(train(job_with(("os.remove %q"):format(out .. "/metrics.jsonl")), out), "metrics.jsonl was removed")
    assert.are.equal(12, steps_in(out))
  end)

  for _, name in ipairs { "model.safetensors", "summary.json" } do
    it("if it cannot write " .. name, function()
      local out = process.folder()
      process.execute { "ln", "-s", "/dev/full", ("%s/%s.partial"):format(out, name) }
      expect.failure(train(jobs.small(), out, "-n", 2), ("cannot write %s/%s: No space"):format(out, name))
    end)
  end

  it("if the disk fills after so many writes that LuaJIT has compiled them", function()
    local source = [[
local output = require "ddprt.output"
local good, full = output.open "/dev/null", output.open "/dev/full"
local files = {}
for index = 1, 1000 do files[index] = index < 1000 and good or full end
for _, file in ipairs(files) do file:write "a line\n" end]]
    expect.failure(process.ddprt { "run", process.file("fill.lua", source) }, "cannot write /dev/full")
  end)

  it("if it cannot print its JSON, and names no line of ddprt's", function()
    local result = process.execute { "sh", "-c", '"$0" train "$1" --json >/dev/full', process.executable, jobs.small() }
    expect.failure(result, "cannot write", "No space left on device")
    assert.is_nil(result.stderr:find "%.lua:", result.stderr)
  end)

  local LOOP = [[
local model = ddprt.nn.linear(1, 1)
local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0.1 }, steps = 7 }
for _ in trainer:steps() do trainer:step(function() return model(ddprt.tensor { { 1 } }):sum() end) end
]]

  it("if its loop forgets finish, and then loses no step", function()
    local script, out = process.file("loop.lua", LOOP), process.folder()
    process.expect_success(process.ddprt { "run", script })
    local words = { "run", "-n", 2, script, "--out", out }
    expect.failure(
      process.ddprt(words),
      "loop.lua:2: the script ended without",
      "saved in " .. out .. "/checkpoints/step-7"
    )
    assert.are.equal(7, #jobs.metrics(out))
    process.write(script, LOOP .. "trainer:finish()")
    expect.mentions(process.expect_success(process.ddprt(words, { flags = { "--resume" } })).stderr, "after step 7")
    assert.are.equal(7, steps_in(out))
  end)

  it("if it leaves by os.exit before finish", function()
    local function run(ending)
      return process.ddprt { "run", process.file("loop.lua", LOOP .. ending), "--out", process.folder() }
    end
    expect.failure(run "os.exit()", "trainer:finish()")
    assert.are.same({ 3, 0 }, { run("os.exit(3)").code, run("trainer:finish(); os.exit()").code })
  end)
end)
