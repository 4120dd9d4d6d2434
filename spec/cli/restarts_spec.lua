local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- A job whose last rank says how it was started and then runs `mischief`, before the first step.
local function job_with(mischief)
  local preamble = [[
local job, given = require "ddprt.ffi.job", require("ddprt.settings").overrides
if rank == world.size - 1 then
  io.stderr:write(("start %%d: %%s %%s\n"):format(job.restarts, given.resume, given.reset_state))
  ffi.C.usleep(50000)
  %s
end
world:barrier()
return dofile %q]]
  return failing.script(preamble:format(mischief, jobs.small()))
end

local function train(ranks, mischief, ...)
  local out = process.folder() .. "/it's here"
  return failing.launch { "train", "-n", ranks, job_with(mischief), "--out", out, "--threads", 1, ... }
end

describe("--max-restarts #cpu", function()
  it("resumes after a death and after a hang, and prints one summary", function()
    local mischief = "if job.restarts == 0 then ffi.C.raise(9) elseif job.restarts == 1 then ffi.C.usleep(6e7) end"
    local result = process.expect_success(train(2, mischief, "--max-restarts", 2, "--timeout", 2, "--json"))
    expect.mentions(result.stderr, "start 0: nil nil", "rank 1 was killed", "restart 1 of 2", "start 1: true nil")
    expect.mentions(result.stderr, "no progress for 2 seconds", "restart 2 of 2", "start 2: true nil")
    local summary, after = dkjson.decode(result.stdout)
    assert.are.same({ 12, "\n" }, { summary.steps, result.stdout:sub(after) })
  end)

  it("works for one rank, even a stopped one, and gives up in the end", function()
    local result = train(1, "ffi.C.raise(job.restarts == 0 and 19 or 9)", "--max-restarts", 1, "--timeout", 0.5)
    expect.mentions(result.stderr, "rank 0 has been stopped for 0.5 seconds", "start 1: true", "giving up")
    assert.are.equal(137, result.code)
  end)

  it("drops --reset-state once a checkpoint has been saved", function()
    local mischief = [[
if job.restarts == 1 then
  local folder = given.out .. "/checkpoints/step-3"
  require("ddprt.ffi.folders").make(folder)
  io.open(folder .. "/manifest.json", "w"):close()
end
print(job.resume_command()); io.stdout:flush(); ffi.C.usleep(50000)
ffi.C.raise(9)]]
    local result = train(1, mischief, "--reset-state", "--resume", "--max-restarts", 2)
    expect.mentions(result.stderr, "start 0: true true", "start 1: true true", "start 2: true nil")
    assert.matches("/it'\\''s here' --threads 1 --max-restarts 2 --resume\n", result.stdout, 1, true)
  end)

  for cause, mischief in pairs {
    ["an error"] = 'error "no progress for me"',
    ["a mismatch"] = "world:broadcast(zeros { 1 }, 0)",
    ["SIGTERM to a rank"] = "ffi.C.raise(15)",
    ["SIGTERM to the launcher"] = 'ffi.C.kill(tonumber(os.getenv "LAUNCHER"), 15); ffi.C.raise(9)',
  } do
    it("does not restart after " .. cause, function()
      local result = train(2, mischief, "--max-restarts", 1)
      expect.failure(result, "start 0")
      assert.is_nil(result.stderr:find "restart 1", result.stderr)
    end)
  end

  it("needs --out, and our own launcher", function()
    expect.failure(process.ddprt { "train", jobs.small(), "--max-restarts", 1 }, "--max-restarts needs --out")
    local words = { process.executable, "train", jobs.small(), "--max-restarts", 1, "--out", process.folder() }
    expect.failure(failing.mpirun(words), "--max-restarts needs ranks that ddprt starts itself")
  end)
end)
