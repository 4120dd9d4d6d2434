--- The `ddprt` command: reads the arguments, starts the ranks, and runs a subcommand on each.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local launcher = require "ddprt.cli.launcher"
local loads = require "ddprt.watch.loads"
local parse = require "ddprt.cli.arguments"
local read_file = require "ddprt.read_file"
local scripts = require "ddprt.cli.scripts"
local seed = require "ddprt.train.seed"
local set = require "ddprt.cli.set"
local settings = require "ddprt.settings"
local signals = require "ddprt.resume.signals"
local stdout = require "ddprt.ffi.stdout"
local timeline = require "ddprt.timeline"

local cli = {}

---@class ddprt.Command
---@field name string
---@field declare fun(parser: any, shared: ddprt.SharedFlags) adds its own arguments and help
---@field ranks? fun(flags: table): integer how many ranks to start, where that is not for -n to say
---@field run? fun(flags: table): table? on every rank; returns what `--json` prints
---@field expect_all_used? fun(flags: table) on every rank, after `run`: raises if the command line was in vain
---@field main? fun(flags: table, executable: string): integer in place of `run`, with no ranks; returns the exit code

---@type ddprt.Command[]
local COMMANDS = {
  require "ddprt.cli.train",
  require "ddprt.cli.run",
  require "ddprt.cli.replay",
  require "ddprt.cli.bench",
  require "ddprt.cli.compare",
  require "ddprt.cli.report",
  require "ddprt.cli.inspect",
  require "ddprt.cli.new",
  require "ddprt.cli.list",
  require "ddprt.cli.doctor",
  require "ddprt.cli.completion",
}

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
  _G.ddprt = require "ddprt"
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
    stdout.write(require("ddprt.json").encode(result) .. "\n")
  end
end

---@param command ddprt.Command
---@param flags table
local function run_rank(command, flags)
  local restore_stdout = flags.json and stdout.divert(io.stderr)
  apply(flags)
  function signals.before_exit(summary)
    conclude(summary, restore_stdout)
  end
  local result = seed.run_script(flags.seed or 0, function()
    settings.overrides.hook = flags.hook and scripts.hook(flags.hook)
    settings.overrides.policy = flags.policy and scripts.policy(flags.policy)
    return command.run(flags)
  end)
  conclude(result, restore_stdout)
  -- These come last, so that they cost none of the run's results.
  blame.fallback = nil
  if command.expect_all_used then command.expect_all_used(flags) end
  set.expect_all_read(flags.script and read_file(flags.script) or nil)
end

--- Returns the exit code.
---@param executable string
---@param words string[]
---@param program string the executable as the user named it
---@return integer
function cli.main(executable, words, program)
  launcher.take_note(words, program)
  local command, flags = parse(COMMANDS, words)
  if command.main then
    local ok, result = xpcall(command.main, blame.explain, flags, executable)
    if ok then return result end
    io.stderr:write("ddprt: error: ", tostring(result), "\n")
    return 1
  end
  flags.ranks = command.ranks and command.ranks(flags) or flags.ranks
  if flags.timeout then job.set_timeout(flags.timeout) end
  if launcher.is_needed(flags) then return launcher.run(executable, flags) end
  local ok, problem = xpcall(run_rank, blame.explain, command, flags)
  if not ok then job.abort(tostring(problem)) end
  return 0
end

return cli
