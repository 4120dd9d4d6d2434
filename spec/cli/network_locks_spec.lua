--- The lock on `--out`, on file systems that have no locks or that keep a lost host's. None is mounted here.
local expect = require "spec.support.expect"
local folders = require "ddprt.ffi.folders"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train(out, env, job)
  return process.ddprt({ "train", job or jobs.small(), "--threads", 1, "--out", out, "--overwrite" }, { env = env })
end

local OF_LOST_HOST = "lost-host 41 1234 77 0\n"

describe("a file system with no locks #cpu", function()
  local preload
  setup(function()
    local source =
      process.file("flock.c", "#include <errno.h>\nint flock(int f, int how) { errno = ENOSYS; return -1; }")
    process.expect_success(process.execute { "cc", "-shared", "-fPIC", source, "-o", source .. ".so" })
    preload = (os.getenv "LD_PRELOAD" or "") .. " " .. source .. ".so"
  end)

  it("still gives a folder to one job at a time, and frees it when that ends or dies", function()
    local out, env = process.folder(), { LD_PRELOAD = preload }
    local second = ("%s train %s --out %s --overwrite"):format(process.executable, jobs.small(), out)
    local script = ('require("ddprt.out_lock").take(%q); os.execute(%q)'):format(out, second .. "; kill -9 $PPID")
    local first = process.ddprt({ "run", process.file("first.lua", script) }, { env = env })
    expect.mentions(first.stderr, "another job is using " .. out)
    assert.are_not.equal("", process.read(out .. "/.lock"))
    process.expect_success(train(out, env))
    assert.are.equal("", process.read(out .. "/.lock"))
  end)

  it("names an owner on another host, and gives way to the same Slurm job's next attempt", function()
    local out = process.folder()
    process.write(out .. "/.lock", OF_LOST_HOST)
    local refused = train(out, { LD_PRELOAD = preload, SLURM_JOB_ID = 78, SLURM_RESTART_COUNT = 1 })
    expect.failure(refused, "process 41 on lost-host", "remove " .. out .. "/.lock")
    process.expect_success(train(out, { LD_PRELOAD = preload, SLURM_JOB_ID = 77, SLURM_RESTART_COUNT = 1 }))
  end)
end)

describe("a lock that has outlasted its host #cpu", function()
  it("is named, and gives way to the same Slurm job's next attempt alone", function()
    local out = process.folder()
    process.write(out .. "/.lock", OF_LOST_HOST)
    finally(assert(folders.lock(out .. "/.lock")))
    expect.failure(train(out, { SLURM_JOB_ID = 77 }), "process 41 on lost-host", "remove " .. out .. "/.lock")
    process.expect_success(train(out, { SLURM_JOB_ID = 77, SLURM_RESTART_COUNT = 1 }))
  end)
end)
