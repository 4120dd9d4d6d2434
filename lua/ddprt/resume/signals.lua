--- SIGINT, SIGTERM and SIGUSR1 during training. A rank that has one says so in its step's report, and so all ranks stop
--- after the same step.
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local say = require "ddprt.say"
local texts = require "ddprt.ffi.comm_texts"

local signals = {}

--- Does the command's last work, such as printing --json, since the script does not return after a signal.
---@type fun(summary: ddprt.Summary)?
signals.before_exit = nil

--- Rank 0 has usually had the same signal, so the other ranks print theirs only if the stop takes this long.
local PATIENCE_SECONDS = 1

local seen_at, has_told

--- Whether this rank has had a signal. Call it in each step.
---@return boolean
function signals.poll()
  job.note_progress()
  local name = job.caught_signal()
  if not name then return false end
  seen_at = seen_at or job.seconds()
  if has_told or (job.rank() > 0 and job.seconds() - seen_at < PATIENCE_SECONDS) then return true end
  has_told = true
  local notice = ("got %s: stopping as soon as all ranks know"):format(name)
  say("%s%s", notice, name == "SIGINT" and "; another ends the job at once, unsaved" or "")
  if job.rank() > 0 then io.stderr:write(("ddprt: rank %d %s\n"):format(job.rank(), notice)) end
  return true
end

--- Every rank calls it, and it does not return: what follows the training in a script is meant for a finished run.
---@param summary ddprt.Summary
---@param path string? of the checkpoint
function signals.exit(summary, path)
  local mine = table.concat({ job.caught_signal() }, " ")
  local all = table.concat(texts.allgather(comm.world(), "the stop on a signal", mine), " ")
  local name, number = all:match "(%w+) (%d+)"
  local stopped = ("%s stopped the run after step %d"):format(name, summary.steps)
  local command = job.resume_command()
  if not path then
    say("%s. Nothing was saved: with --out DIR, it could have been resumed", stopped)
  elseif command then
    say("%s, which is saved in %s. To resume: %s", stopped, path, command)
  else
    say("%s, which is saved in %s. To go on, run it again with --resume, or the job's key resume = true", stopped, path)
  end
  summary.signal = name
  job.set_exit_code(128 + tonumber(number))
  if signals.before_exit then signals.before_exit(summary) end
  os.exit(0)
end

return signals
