--- `ddprt compare` up to its report: checks what was asked, prepares the folder, and makes the runs.
local commands = require "ddprt.cli.comparison.commands"
local machine = require "ddprt.cli.comparison.machine"
local open_store = require "ddprt.cli.comparison.store"
local out_lock = require "ddprt.out_lock"
local preview_of = require "ddprt.cli.comparison.preview"
local process = require "ddprt.ffi.process"
local run_all = require "ddprt.cli.comparison.runner"
local say = require "ddprt.say"
local text = require "ddprt.report.text"

local comparison = {}

---@class ddprt.Request
---@field executable string
---@field flags table
---@field typed ddprt.TypedFlag[]

---@class ddprt.Study: ddprt.Request
---@field preview ddprt.Preview

---@param store ddprt.Store
local function point_out_left_out(store)
  for _, run in ipairs(store.planned.left_out) do
    local format = "%s is not in the table, as this command does not ask for it. It is kept, for when one does"
    if run.state == "finished" or store:has_checkpoint(run) then say(format, text.clean(store:folder_of(run))) end
  end
end

--- A comparison on one rank gives a table that looks sound, so a forgotten -n could cost hours.
---@param flags table
local function point_out_one_rank(flags)
  for _, each in ipairs(flags.sweeps) do
    if each.name == "n" then return end
  end
  if not flags.ranks then say "with no -n, each run has one rank, and nothing crosses a link: try -n 2" end
end

--- A name that is only mentioned passes the first check. Once all runs have finished, it is known if any read it.
---@param flags table
---@param runs ddprt.PlannedRun[]
---@return string? problem
local function unread_name(flags, runs)
  local is_read = { n = true }
  for _, run in ipairs(runs) do
    if run.state ~= "finished" or not run.read then return nil end
    for _, name in ipairs(run.read) do
      is_read[name] = true
    end
  end
  for _, each in ipairs(flags.sweeps) do
    if not is_read[each.name] then return ("--sweep %s did nothing, as no run read it"):format(each.name) end
  end
  for _, each in ipairs(flags.sweeps[1] and flags.set or {}) do
    local is_recorded = each.name:find "^[%a_][%w_]*$"
    if is_recorded and not is_read[each.name] then
      return ("--set %s did nothing, as no run read it"):format(each.name)
    end
  end
end

--- Returns no lock if nothing could start.
---@param executable string
---@param flags table
---@param typed ddprt.TypedFlag[]
---@return integer exit_code
---@return ddprt.OutLock? lock of the comparison's folder
---@return string? problem to raise after the report
function comparison.run(executable, flags, typed)
  local preview, code = preview_of { executable = executable, flags = flags, typed = typed }
  if not preview then return code end
  local study, shares = { executable = executable, flags = flags, typed = typed, preview = preview }, machine.of(flags)
  local lock = flags.out and out_lock.take(flags.out) or out_lock.take_unused "runs/compare-"
  local store = open_store(study, lock, {
    job = flags.job,
    length = ("%s steps, %s epochs"):format(flags.steps or "the job's", flags.epochs or "the job's"),
    conditions = commands.conditions(typed),
    target_loss = flags.target_loss,
    networks = flags.networks and flags.networks[1] and flags.networks,
    runs = {},
  })
  point_out_one_rank(flags)
  run_all(study, store, shares)
  point_out_left_out(store)
  return process.signal() and 128 + process.signal() or 0, lock, unread_name(flags, store.planned.runs)
end

return comparison
