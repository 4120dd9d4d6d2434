--- Training runs on real ranks that are stopped, killed and moved to other rank counts.
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
local kit = require "spec.checkpoint.kit"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"

--- A job whose last rank runs `mischief` before step 5.
local function job_with(mischief)
  return failing.script(([[
local job = dofile %q
job.hook, job.steps = ddprt.hooks.sign(), 130
function job.lr(step)
  if step == 5 and rank == world.size - 1 then %s end
  return 0.01
end
return job]]):format(jobs.small(), mischief))
end

local function train(job, ranks, ...)
  return failing.launch { "train", job, "-n", ranks, "--threads", 1, ... }
end

local function weights_in(out)
  return process.read(out .. "/model.safetensors")
end

describe("a training run #cpu", function()
  local unbroken
  lazy_setup(function()
    unbroken = process.folder()
    process.expect_success(train(job_with "", 2, "--out", unbroken))
  end)

  it("saves on a signal to one rank, and goes on by the command that it prints", function()
    local out = process.folder() .. "/it's here"
    local result = train(job_with "ffi.C.raise(15)", 2, "--out", out, "--json")
    local summary = dkjson.decode(result.stdout)
    assert.are.same({ 143, 6, "SIGTERM" }, { result.code, summary.steps, summary.signal })
    assert.are.same({ "step-6" }, kit.list(out .. "/checkpoints"))
    assert.is_nil(io.open(out .. "/summary.json") or io.open(out .. "/model.safetensors"))
    local command = result.stderr:match "SIGTERM stopped the run after step 6.*To resume: ([^\n]*)"
    summary = dkjson.decode(process.expect_success(process.execute { "sh", "-c", command }).stdout)
    assert.is_true(weights_in(unbroken) == weights_in(out))
    local whole = dkjson.decode(process.read(unbroken .. "/summary.json"))
    assert.are.same({ 130, 130, whole.payload_bytes }, { summary.steps, #jobs.metrics(out), summary.payload_bytes })
  end)

  it("stops within 100 steps where the ranks never meet, and says if nothing was saved", function()
    local result = train(job_with "ffi.C.raise(10)", 2, "--policy", "local_sgd{period=1000}")
    assert.are.equal(138, result.code)
    expect.mentions(result.stderr, "SIGUSR1 stopped the run after step 100. Nothing was saved")
  end)

  it("of a script's own loop saves on SIGINT, and ends the script", function()
    local script = failing.script [[
local model, state = ddprt.nn.linear(1, 1), { turns = 0 }
local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam(), steps = 9, state = state }
for step in trainer:steps() do
  if step == 3 then ffi.C.raise(2) end
  trainer:step(function() return model(zeros { 1, 1 }):sum() end)
  state.turns = state.turns + 1
end
print(trainer:finish().steps, state.turns)]]
    local out = process.folder()
    local result = failing.launch { "run", script, "--out", out }
    assert.are.same({ 130, "" }, { result.code, result.stdout })
    expect.mentions(result.stderr, "got SIGINT", "after step 3", "--resume")
    assert.are.equal("9\t9\n", failing.launch({ "run", script, "--out", out, "--resume" }).stdout)
  end)

  it("gives a resumed script's new generators the streams that they had, wherever it makes them", function()
    local script = failing.script [[
local function draw() return ddprt.generator("shared"):number() end
local model, policy = ddprt.nn.linear(1, 1), { on_start = draw, on_step = draw }
local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam(), policy = policy }
local before, inside = draw(), nil
for _ in trainer:steps(ddprt.args.last) do
  inside = draw()
  trainer:step(function() return model(zeros { 1, 1 }):sum() end)
end
local after = draw()
trainer:finish()
local last = draw()
assert(before ~= inside and before ~= after and before ~= last and after ~= last)
print(before, inside, after, last)]]
    local function drawn(out, last)
      return process.expect_success(failing.launch { "run", script, "--out", out, "--resume", "--set", last }).stdout
    end
    local out = process.folder()
    drawn(out, "last=2")
    assert.are.equal(drawn(process.folder(), "last=3"), drawn(out, "last=3"))
  end)

  it("restarts by itself from a checkpoint after a rank's death", function()
    local out, job = process.folder(), job_with 'if require("ddprt.ffi.job").restarts == 0 then ffi.C.raise(9) end'
    local result = train(job, 2, "--out", out, "--checkpoint-every", 4, "--max-restarts", 1)
    expect.mentions(process.expect_success(result).stderr, "rank 1 was killed", "resuming after step 4")
    assert.is_true(weights_in(unbroken) == weights_in(out))
  end)

  it("knows its hook's file with and without --watch", function()
    local job, out, hook = jobs.small(), process.folder(), "examples/hooks/random_k.lua"
    process.expect_success(train(job, 1, "--out", out, "--hook", hook, "--resume", "--steps", 4, "--watch"))
    local result = process.expect_success(train(job, 1, "--out", out, "--hook", hook, "--resume"))
    expect.mentions(result.stderr, "resuming after step 4")
    assert.is_nil(result.stderr:find "warning", result.stderr)
  end)

  it("knows a built-in policy and optimizer under --watch, and regroups on another rank count", function()
    local job = jobs.small(("optimizer = dofile %q"):format(process.file("sgd.lua", "return ddprt.optim.sgd{lr=0.1}")))
    local out, policy =
      process.folder(), process.file("levels.lua", "return ddprt.policies.hierarchical{ {period=2, size=2} }")
    local function resume(ranks, steps, ...)
      return train(job, ranks, "--out", out, "--policy", policy, "--resume", "--steps", steps, ...)
    end
    process.expect_success(resume(4, 2))
    expect.mentions(process.expect_success(resume(2, 4, "--watch")).stderr, "resuming after step 2")
    process.write(policy, "return ddprt.policies.hierarchical{ {period=3, size=2} }")
    expect.failure(resume(2, 6, "--watch"), "the policy was hierarchical{{period=2", "and is hierarchical{{period=3")
  end)

  it("does not take an earlier run's checkpoints for its own when it restarts", function()
    local out = process.folder()
    process.expect_success(train(jobs.small(), 1, "--out", out, "--checkpoint-every", 2, "--steps", 2))
    local dying = 'if require("ddprt.ffi.job").restarts == 0 then ffi.C.raise(9) end return dofile %q'
    local result = train(failing.script(dying:format(jobs.small())), 1, "--out", out, "--max-restarts", 1)
    assert.are.equal(1, result.code)
    expect.mentions(result.stderr, "restart 1 of 1", "has checkpoints of an earlier run")
  end)

  it("refuses ranks that do not share the folder, before the first step", function()
    local script = failing.script(([[
ffi.cdef "int chdir(const char *);"
local job = dofile %q
if rank == 1 then ffi.C.chdir %q else ffi.C.chdir %q end
return job]]):format(jobs.small(), process.folder(), process.folder()))
    local result = train(script, 2, "--out", "run", "--checkpoint-every", 10)
    expect.failure(result, "run is not the folder that rank 0 sees", "rank 1")
    assert.is_nil(result.stderr:find "step 1")
  end)

  it("gives its model to a script on another rank count", function()
    local out = process.folder()
    local job = process.file("job.lua", 'return require("spec.checkpoint.runs").job()')
    process.expect_success(train(job, 2, "--out", out, "--resume"))
    local load, folder = require("ddprt").checkpoint.load, out .. "/checkpoints/step-12"
    kit.refuses({ "saved on 2 ranks", "only = " }, load, folder)
    local final, own = runs.job().model, runs.job().model
    require("ddprt.nn.weights").load(final, out .. "/model.safetensors")
    assert.is_nil(load(folder, { only = { "model" }, into = { model = own } }).run)
    assert.are.same(runs.bits(final), runs.bits(own))
    kit.refuses({ "modle", "is not in the checkpoint" }, load, folder, { only = { "modle" } })
    kit.refuses({ "state", "`only` leaves out" }, load, folder, { only = { "model" }, into = { state = {} } })
  end)

  it("is caught by the soak test if it leaks memory or files", function()
    local hook = process.file(
      "leak.lua",
      [[
local kept = {}
return function(bucket)
  kept[#kept + 1] = { ddprt.zeros(2 ^ 14):fill(1), io.open "/dev/null" }
  bucket:comm():allreduce(bucket:buffer(), "mean")
end]]
    )
    local result = process.execute { "tools/soak", 200, "--hook", hook }
    assert.are.equal(1, result.code)
    expect.mentions(result.stderr, "rank 1 grew by", "files open")
  end)

  it("passes the soak test, unless it leaks pipes #resident", function()
    expect.mentions(process.expect_success(process.execute { "tools/soak", 200 }).stdout, "Flat")
    local hook = "(function(t) return function(b) t[#t + 1] = io.popen 'true'; b:buffer():fill(0) end end) {}"
    expect.mentions(process.execute({ "tools/soak", 200, "--hook", hook }).stderr, "files open")
  end)

  it("is caught by the soak test if it leaks a little of Lua's memory", function()
    local hook = "(function(t) return function(b) t[#t + 1] = ('x'):rep(10000) .. #t; b:buffer():fill(0) end end) {}"
    local result = process.execute { "tools/soak", 200, "--hook", hook }
    assert.are.equal(1, result.code)
    assert.matches("its Lua objects by [7-9]%d%d kB", result.stderr)
  end)

  it("warns of another --set, and keeps the old one in run.json", function()
    local out, job = process.folder(), jobs.small "state = { a = ddprt.args.a }"
    local function resume(steps, set)
      return process.expect_success(train(job, 1, "--out", out, "--resume", "--steps", steps, "--set", set))
    end
    resume(2, "a=1")
    expect.mentions(resume(4, "a=2").stderr, "had --set a=1 up to step 2, and now has --set a=2")
    assert.is_nil(resume(6, "a=2").stderr:find "now has")
    local about = dkjson.decode(process.read(out .. "/run.json"))
    assert.are.same({ 2, 1, 1, 2 }, { about.set.a, #about.earlier, about.earlier[1].set.a, about.earlier[1].last_step })
    resume(6, "a=3") -- it takes no step, so no step ran with it
    resume(8, "a=2")
    assert.are.same(about, dkjson.decode(process.read(out .. "/run.json")))
    expect.mentions(process.expect_success(process.ddprt { "report", out }).stdout, "up to step 2 it had --set a=1")
  end)

  it("refuses a folder that another job is using", function()
    local out = process.folder()
    local unlock = assert(require("ddprt.ffi.folders").lock(out .. "/.lock"))
    expect.failure(train(jobs.small(), 1, "--out", out), "another job is using " .. out)
    unlock()
    assert.are.same({ ".lock" }, kit.list(out))
  end)

  it("that version 1 saved goes on to the same losses", function()
    local out = process.folder() .. "/run"
    process.execute { "cp", "-r", "spec/fixtures/run-v1", out }
    local result = process.expect_success(train("spec/fixtures/run-v1.lua", 2, "--out", out, "--resume"))
    expect.mentions(result.stderr, "resuming after step 5")
    assert.is_nil(result.stderr:find "has changed")
    -- An unbroken run's, from that version. Other CPUs round otherwise.
    expect.near(
      { 0.724794, 0.667739, 0.601556, 0.655944, 0.517319 },
      { unpack(jobs.column(jobs.metrics(out), "loss"), 6) },
      1e-4
    )
  end)

  it("that version 1 saved with skewed data and a residual goes on, twice, and with another batch size", function()
    local function resume(out, ...)
      local result = process.expect_success(train("spec/fixtures/skewed-v1.lua", 2, "--out", out, "--resume", ...))
      return result.stderr, jobs.metrics(out)
    end
    local out, other = process.folder() .. "/run", process.folder() .. "/run"
    process.execute { "cp", "-r", "spec/fixtures/skewed-v1", out }
    process.execute { "cp", "-r", "spec/fixtures/skewed-v1", other }
    assert.is_nil(resume(out, "--steps", 9):find "has changed")
    local said, lines = resume(out)
    assert.is_nil(said:find "warning", said)
    -- An unbroken run's, from that version.
    expect.near({ 1.020615, 1.02717, 1.016346, 0.994341, 1.003223 }, { unpack(jobs.column(lines, "loss"), 8) }, 1e-4)
    said, lines = resume(other, "--set", "batch=2")
    assert.is_nil(said:find "planned for", said)
    for step = 8, 17 do -- the cosine is half way after step 7
      expect.near(0.05 * (1 + math.cos(math.pi * (step + 2) / 20)), lines[step].lr, 1e-12)
    end
  end)

  it("survives kills at random moments", function()
    expect.mentions(process.expect_success(process.execute { "tools/kill-test", 3 }).stdout, "the unbroken run's")
  end)

  it("survives a full disk", function()
    if process.execute({ "unshare", "--mount", "--map-root-user", "true" }).code ~= 0 then
      return pending "there are no user namespaces"
    end
    local result = process.execute { "tools/kill-test", "--full-disk", 2 }
    expect.mentions(process.expect_success(result).stdout, "the unbroken run's")
  end)
end)
