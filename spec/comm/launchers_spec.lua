-- Slurm and the other launchers are not run here. Their variables are, as their manuals and sources give them.
local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local SIZE = "local world = ddprt.world(); if world.rank == 0 then io.write(world.size) end"

local function size_in(env, ...)
  return process.ddprt({ "run", process.file("size.lua", SIZE), ... }, { env = env })
end

--- The variables of a step's first task, and more.
local function step(tasks, more)
  local env = {
    SLURM_JOB_ID = 7,
    SLURM_JOBID = 7,
    SLURM_STEP_ID = 0,
    SLURM_STEPID = 0,
    SLURM_NODELIST = process.execute({ "hostname", "-s" }).stdout:match "%S+",
    SLURM_NNODES = 1,
    SLURM_TASKS_PER_NODE = tasks,
    SLURM_NTASKS = tasks,
    SLURM_STEP_NUM_TASKS = tasks,
    SLURM_PROCID = 0,
  }
  for name, value in pairs(more or {}) do
    env[name] = value
  end
  return env
end

describe("in Slurm #cpu", function()
  for name, env in pairs {
    ["a step of one task"] = step(1),
    ["srun --pty --mpi=pmix bash"] = step(1, { SLURM_PTY_PORT = 1, PMIX_RANK = 0, PMIX_NAMESPACE = "slurm.pmix.7.0" }),
    ["srun -n4 --pty bash"] = step(4, { SLURM_PTY_PORT = 1 }),
    ["srun -n4 --pty --mpi=pmi2 bash"] = step(4, { SLURM_PTY_PORT = 1, PMI_SIZE = 4, PMI_RANK = 0 }),
  } do
    it(name .. " runs one rank, or as many as -n says", function()
      assert.are.equal("1", process.expect_success(size_in(env)).stdout)
      assert.are.equal("3", process.expect_success(size_in(env, "-n", 3)).stdout)
    end)
  end

  it("a shell runs train, compare and doctor", function()
    local options, job = { env = step(4, { SLURM_PTY_PORT = 1 }) }, jobs.small()
    assert.are.equal(2, process.summary({ "train", "-n", 2, job }, options).ranks)
    process.expect_success(process.ddprt({ "compare", "-n", 2, job, "--out", process.folder() .. "/out" }, options))
    assert.are.equal("started 2 ranks, which summed a tensor", process.summary({ "doctor" }, options).mpirun.detail)
  end)

  --- Whether ddprt takes itself for a rank, when `task` is the step's task. It does not join, which would need Slurm.
  local function is_rank(env, task)
    local script = process.file("ask.lua", 'io.write(tostring(require("ddprt.ffi.job").is_launched()))')
    env.LUA_PATH, env.ASK = process.build .. "/lua/?.lua;;", script
    return process.expect_success(process.execute({ "sh", "-c", task }, { env = env })).stdout
  end
  local AS_TASK, IN_TASK = "export SLURM_TASK_PID=$$; exec luajit $ASK", "export SLURM_TASK_PID=$$; luajit $ASK; :"

  it("the tasks of a step are ranks, though the srun was typed into such a shell", function()
    assert.are.equal("true", is_rank(step(4), IN_TASK))
    assert.are.equal("true", is_rank(step(4, { SLURM_PTY_PORT = 1 }), AS_TASK))
    assert.are.equal("true", is_rank(step(4, { SLURM_PTY_PORT = 1 }), IN_TASK))
    assert.are.equal("true", is_rank(step(4, { SLURM_PTY_PORT = 1, SLURM_PROCID = 2 }), "luajit $ASK"))
  end)

  it("on a terminal, the task itself is a rank, and a command of its shell is not", function()
    local on_terminal = "SHELL=/bin/sh script -qec %s /dev/null"
    assert.are.equal("true", is_rank(step(4, { SLURM_PTY_PORT = 1 }), on_terminal:format(process.quote(AS_TASK))))
    assert.are.equal("false", is_rank(step(4, { SLURM_PTY_PORT = 1 }), on_terminal:format(process.quote(IN_TASK))))
  end)
end)

describe("with its ranks on other hosts of an allocation #cpu", function()
  it("the launcher restarts after a death and after a hang, but not after an error", function()
    -- Ranks that cannot find the launcher's table take it for another host's.
    local mpirun = process.execute({ "sh", "-c", "command -v mpirun" }).stdout:match "[^\n]+"
    local shim =
      process.file("mpirun", ('#!/bin/sh\nunset DDPRT_RANK_TABLE\nexec %s "$@"'):format(process.quote(mpirun)))
    process.expect_success(process.execute { "chmod", "+x", shim })
    local script = failing.script [[
local restarts = require("ddprt.ffi.job").restarts
world:barrier()
if rank == 1 and restarts == 0 then ffi.C.raise(9) end
if rank == 1 and restarts == 1 then ffi.C.usleep(6e7) end
if rank == 1 then error "boom" end
world:barrier()]]
    local words = { "run", "-n", 2, script, "--max-restarts", 3, "--timeout", 2, "--out", process.folder() }
    local result = process.ddprt(words, { env = step(1, { PATH = shim:match "^(.*)/" .. ":" .. os.getenv "PATH" }) })
    expect.mentions(result.stderr, "a rank was killed by signal 9", "no progress for 2 seconds", "restart 2", "boom")
    assert.are.same({ 1 }, { result.code, (result.stderr:match "restart 3") })
  end)
end)

describe("under a launcher whose processes would each train alone #cpu", function()
  for name, env in pairs {
    torchrun = { WORLD_SIZE = 2, RANK = 1, LOCAL_RANK = 1, TORCHELASTIC_RUN_ID = "none" },
    horovodrun = { HOROVOD_SIZE = 2, HOROVOD_RANK = 0 },
    mpiexec = { PMI_SIZE = 2, PMI_RANK = 0 },
  } do
    it("ddprt refuses, and names " .. name, function()
      expect.failure(size_in(env), name, "with -n 2")
      expect.failure(size_in(env, "-n", 2), name, "with -n 2")
    end)
  end

  it("it refuses in a Slurm step too, as `srun torchrun` makes", function()
    expect.failure(size_in(step(1, { WORLD_SIZE = 8, RANK = 3 })), "torchrun", "unset WORLD_SIZE")
  end)

  it("a lone process runs, and so does a command that has no ranks", function()
    assert.are.equal("2", process.expect_success(size_in({ WORLD_SIZE = 1, RANK = 0 }, "-n", 2)).stdout)
    process.expect_success(process.ddprt({ "completion", "bash" }, { env = { WORLD_SIZE = 2, RANK = 0 } }))
  end)
end)
