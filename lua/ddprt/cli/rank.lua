--- Runs a command on one rank, with the command line applied.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local json = require "ddprt.json"
local launcher = require "ddprt.cli.launcher"
local loads = require "ddprt.watch.loads"
local scripts = require "ddprt.cli.scripts"
local seed = require "ddprt.train.seed"
local set = require "ddprt.cli.set"
local settings = require "ddprt.settings"
local signals = require "ddprt.resume.signals"
local stdout = require "ddprt.ffi.stdout"
local timeline = require "ddprt.timeline"

--- The flags that replace a job's keys, as they are.
local OVERRIDES = {
  "steps",
  "epochs",
  "evaluate_every",
  "seed",
  "out",
  "overwrite",
  "bucket_mb",
  "record",
  "measure_error",
  "resume",
  "reset_state",
  "checkpoint_every",
  "keep_checkpoints",
}

---@param flags table
local function apply(flags)
  local world = comm.world()
  launcher.check_flags(flags)
  settings.flags = flags
  if flags.ranks and flags.ranks ~= world.size then
    blame.raise("%d ranks are asked for, by -n or by the trace, but mpirun or srun started %d", flags.ranks, world.size)
  end
  job.set_checked(not flags.no_check)
  if flags.threads then device.set_threads(flags.threads) end
  device.default = flags.device or device.default
  device.open()
  _G.ddprt = ddprt
  set.apply(flags)
  for _, key in ipairs(OVERRIDES) do
    settings.overrides[key] = flags[key]
  end
  -- The option also wins over a job's `resume`, but for a restart.
  if flags.overwrite and not flags.resume then settings.overrides.resume = false end
  settings.overrides.link = flags.link and flags.link.bits_per_second
  if flags.timeline then timeline.open(flags.timeline) end
  if flags.watch then loads.track() end
end

---@param result table?
---@param restore_stdout fun()? with `--json`
local function conclude(result, restore_stdout)
  timeline.close()
  if restore_stdout and job.rank() == 0 then
    restore_stdout()
    stdout.write(json.encode(result) .. "\n")
  end
end

---@param command ddprt.Command
---@param flags table
return function(command, flags)
  local restore_stdout = flags.json and stdout.divert(io.stderr)
  apply(flags)
  function signals.before_exit(summary)
    conclude(summary, restore_stdout)
  end
  local result = seed.run_script(flags.seed or 0, function()
    for _, role in ipairs { "method", "hook", "policy", "optimizer" } do
      settings.overrides[role] = flags[role] and scripts[role](flags[role])
    end
    return command.run(flags)
  end, ddprt)
  conclude(result, restore_stdout)
  -- These come last, so that the run's results are written even if they raise.
  blame.fallback = nil
  if command.expect_all_used then command.expect_all_used(flags) end
  set.expect_all_read()
end
