--- The `ddprt` command: reads the arguments, starts the ranks, and runs a subcommand on each.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local files = require "ddprt.ffi.files"
local generator = require "ddprt.ffi.generator"
local job = require "ddprt.ffi.job"
local parse = require "ddprt.cli.arguments"
local scripts = require "ddprt.cli.scripts"
local settings = require "ddprt.settings"

local cli = {}

---@class ddprt.Command
---@field name string
---@field declare fun(parser: any, shared: ddprt.SharedFlags) adds its own arguments and help
---@field ranks? fun(flags: table): integer how many ranks to start, where that is not for -n to say
---@field run fun(flags: table): table? on every rank; returns what `--json` prints

---@type ddprt.Command[]
local COMMANDS = {
  require "ddprt.cli.train",
  require "ddprt.cli.run",
  require "ddprt.cli.replay",
  require "ddprt.cli.bench",
  require "ddprt.cli.list",
  require "ddprt.cli.doctor",
}

---@param flags table
local function apply(flags)
  if flags.timeout then job.set_timeout(flags.timeout) end
  local world = comm.world()
  if flags.ranks and flags.ranks ~= world.size then
    blame.raise("%d ranks are asked for, by -n or by the trace, but mpirun or srun started %d", flags.ranks, world.size)
  end
  job.set_checked(not flags.no_check)
  if flags.threads then device.set_threads(flags.threads) end
  device.default = flags.device or device.default
  device.open()
  generator.seed = flags.seed or 0
  for _, setting in ipairs(flags.set or {}) do
    settings.unread[setting.name] = setting.value
  end
  _G.ddprt = require "ddprt"
  for _, key in ipairs { "steps", "epochs", "seed", "out", "bucket_mb", "record", "measure_error" } do
    settings.overrides[key] = flags[key]
  end
  settings.overrides.hook = flags.hook and scripts.hook(flags.hook)
  settings.overrides.policy = flags.policy and scripts.policy(flags.policy)
end

---@param command ddprt.Command
---@param flags table
local function run_rank(command, flags)
  local restore_stdout = flags.json and files.divert_stdout()
  apply(flags)
  local result = command.run(flags)
  if job.rank() > 0 then return end
  for _, name in ipairs(check.sorted_keys(settings.unread)) do
    io.stderr:write(("ddprt: warning: no script read ddprt.args[%q], so that --set did nothing\n"):format(name))
  end
  if restore_stdout then
    restore_stdout()
    assert(io.stdout:write(require("ddprt.json").encode(result), "\n"))
    assert(io.stdout:flush())
  end
end

--- Returns the exit code.
---@param executable string
---@param words string[]
---@return integer
function cli.main(executable, words)
  local command, flags = parse(COMMANDS, words)
  flags.ranks = command.ranks and command.ranks(flags) or flags.ranks
  if (flags.ranks or 1) > 1 and not job.is_launched() then
    return job.launch(flags.ranks, { executable, unpack(words) })
  end
  local ok, problem = xpcall(run_rank, blame.explain, command, flags)
  if not ok then job.abort(tostring(problem)) end
  return 0
end

return cli
