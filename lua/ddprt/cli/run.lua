local blame = require "ddprt.base.blame"
local job = require "ddprt.ffi.job"
local scripts = require "ddprt.cli.scripts"
local set = require "ddprt.cli.set"
local settings = require "ddprt.settings"
local signals = require "ddprt.resume.signals"
local task = require "ddprt.ffi.task"
local unfinished = require "ddprt.train.unfinished"
local unused = require "ddprt.cli.unused"

local EPILOG = [[
For example, with sum.lua:
  local world = ddprt.world()
  print(world.rank, world:allreduce(ddprt.tensor { world.rank }, "sum"):item())

  ddprt run -n 3 sum.lua

Put -- before any of the script's own arguments that start with a dash.]]

---@param flags table
local function expect_options_used(flags)
  if not settings.started.any then return unused.expect_none_for_job(flags) end
  if not settings.started.with_out then unused.expect_none_for_folder(flags) end
end

--- A script that leaves by `os.exit` must not report success with a model unwritten or an option ignored, either.
---@param flags table
local function guard_exit(flags)
  local exit = os.exit
  local function expect_done()
    unfinished.expect_none(false)
    if task.current.activity then return end -- the check of --set cannot communicate in mid-step
    blame.fallback = nil
    expect_options_used(flags)
    set.expect_all_read()
  end
  rawset(os, "exit", function(code, ...)
    if code == nil or code == 0 or code == true then
      local ok, problem = pcall(expect_done)
      if not ok then job.abort(tostring(problem)) end
    end
    exit(code == nil and 0 or code, ...)
  end)
  local before_exit = signals.before_exit
  function signals.before_exit(summary) -- a signal's exit has a code of its own
    rawset(os, "exit", exit)
    assert(before_exit)(summary)
  end
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt run SCRIPT.lua [ARG...] [OPTION...]"
    parser:description("Runs any Lua script on every rank. The options apply to a job that it trains."):epilog(EPILOG)
    parser:argument("script", "The Lua file.")
    parser:argument("arguments", "For the script, as ... and in arg."):args "*"
    shared.value(parser, "--out", "DIR", shared.text, "The folder of the run that the script trains.")
    shared.overwrite(parser, "the finished run, model or checkpoints in that folder")
    shared.watch(parser)
    shared.checkpoints(parser)
    shared.ranks(parser)
  end,
  run = function(flags)
    _G.arg = { [0] = flags.script, unpack(flags.arguments) }
    guard_exit(flags)
    local result = scripts.run_file(flags.script, unpack(flags.arguments))
    local has_model = type(result) == "table" and rawget(result, "model")
    if has_model and (rawget(result, "optimizer") or rawget(result, "data")) and not settings.started.any then
      blame.raise "this file returns a job, which `ddprt run` does not train: use `ddprt train`"
    end
  end,
  expect_all_used = function(flags)
    unfinished.expect_none(true)
    expect_options_used(flags)
  end,
}
