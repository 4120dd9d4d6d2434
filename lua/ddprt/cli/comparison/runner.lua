--- Makes a comparison's runs in the plan's order, as many at once as the machine lends slots, and shows their progress.
local commands = require "ddprt.cli.comparison.commands"
local files = require "ddprt.ffi.files"
local job = require "ddprt.ffi.job"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local process = require "ddprt.ffi.process"
local run_files = require "ddprt.train.run_files"
local say = require "ddprt.say"
local show = require "ddprt.show"
local text = require "ddprt.report.text"
local time_left = require "ddprt.cli.comparison.time_left"

local TAIL_BYTES = 16384

---@class ddprt.Running
---@field run ddprt.PlannedRun
---@field slot ddprt.Slot
---@field number integer it is this run of the comparison to start
---@field started_at number
---@field is_resumed boolean
---@field tail string the end of what it has printed
---@field unshown string the start of a line, if it shares the terminal

---@class ddprt.Runner
---@field study ddprt.Study
---@field store ddprt.Store
---@field machine ddprt.Machine
---@field running table<integer, ddprt.Running> by child
---@field is_tried table<ddprt.PlannedRun, true> by this command
---@field is_said table<string, true>
local Runner = {}
Runner.__index = Runner

---@param run ddprt.PlannedRun
---@return integer
function Runner:ranks_of(run)
  for _, each in ipairs(run.values) do
    if each.name == "n" then
      return each.value --[[@as integer]]
    end
  end
  return self.study.flags.ranks or 1
end

---@return ddprt.PlannedRun[] waiting
---@return integer count of those and of the runs that this command has started
function Runner:waiting()
  local waiting, count = {}, 0
  for _, run in ipairs(self.store.planned.runs) do
    if not (self.is_tried[run] or self.store:is_complete(run)) then table.insert(waiting, run) end
    if self.is_tried[run] then count = count + 1 end
  end
  return waiting, count + #waiting
end

--- Such as ", about 4 min 10 s left"; empty until a run has been timed, and once the last is overdue.
---@return string
function Runner:time_left()
  local remaining, timed, waiting, count = {}, {}, self:waiting()
  local function add(run, elapsed)
    table.insert(remaining, { run = run, elapsed = elapsed, at_once = self.machine:at_once(self:ranks_of(run), count) })
  end
  for _, run in ipairs(waiting) do
    add(run, 0)
  end
  for _, running in pairs(self.running) do
    add(running.run, job.seconds() - running.started_at)
  end
  for _, run in ipairs(self.store.planned.runs) do
    if run.seconds and self.store:is_complete(run) then table.insert(timed, run) end
  end
  local seconds = remaining[1] and not process.signal() and time_left(remaining, timed)
  return seconds and seconds > 0 and (", about %s left"):format(show.duration(seconds)) or ""
end

--- Fails a run that would train over the only copy of its model.
---@param run ddprt.PlannedRun
function Runner:spare_model(run)
  local folder = self.store:folder_of(run)
  if not files.exists(folder .. "/" .. run_files.MODEL) or self.store:has_checkpoint(run) then return end
  self.is_tried[run], run.state = true, "failed"
  run.error = run.error or "it has a model, but no checkpoint to go on from"
  say("to run it again, delete %s, which has a model", text.clean(folder))
end

---@param run ddprt.PlannedRun
---@param slot ddprt.Slot
function Runner:start(run, slot)
  local store, folder = self.store, self.store:folder_of(run)
  local number, is_resumed = #store.planned.runs - #self:waiting() + 1, store:has_checkpoint(run)
  io.stderr:write(("[%d/%d] %s%s\n"):format(number, #store.planned.runs, text.clean(folder), self:time_left()))
  self.is_tried[run] = true
  store:begin(run)
  local options = { cores = slot.cores, gpus = slot.gpus, has_no_terminal = slot.is_shared }
  self.running[process.start(commands.train(self.study, run, folder, slot), options)] = {
    run = run,
    slot = slot,
    number = number,
    started_at = job.seconds(),
    is_resumed = is_resumed,
    tail = "",
    unshown = "",
  }
end

--- No run overtakes another. So one that starts alone stays alone, and each is known from its start to share or not.
function Runner:start_what_fits()
  for _, run in ipairs(self.study.flags.resume and self:waiting() or {}) do
    self:spare_model(run)
  end
  local slots, waiting, count = {}, self:waiting()
  for index, run in ipairs(waiting) do
    slots[index] = self.machine:take(self:ranks_of(run), count)
    if not slots[index] then break end
    local shortage = self.machine:shortage(self:ranks_of(run), count)
    if shortage and not self.is_said[shortage] then
      self.is_said[shortage] = true
      say("%s", shortage)
    end
  end
  local are_shared = #slots > 1 or next(self.running) ~= nil
  for index, slot in ipairs(slots) do
    slot.is_shared = are_shared
    if not process.signal() then self:start(waiting[index], slot) end
  end
end

--- Runs that share the terminal print whole lines, each after its run's number.
---@param running ddprt.Running
---@param printed string
local function pass_on(running, printed)
  running.tail = (running.tail .. printed):sub(-TAIL_BYTES)
  if not running.slot.is_shared then return io.stderr:write(printed) end
  local lines, rest = ("\n" .. running.unshown .. printed):match "^(.*\n)(.*)$"
  for line in lines:sub(2):gmatch "[^\n]*\n" do
    io.stderr:write(("[%d] %s"):format(running.number, line))
  end
  running.unshown = rest
  if #rest > TAIL_BYTES then pass_on(running, "\n") end
end

---@param running ddprt.Running
---@param code integer
function Runner:finish(running, code)
  local run, seconds = running.run, job.seconds() - running.started_at
  run.state, run.error = code == 0 and "finished" or process.signal() and "interrupted" or "failed", nil
  if run.state == "failed" then
    run.error = text.shortened(running.tail:match ".*ddprt: error: ([^\n]*)" or ("exit code %d"):format(code), 1000)
  end
  run.seconds = code == 0 and not running.is_resumed and seconds or nil
  self.machine:give_back(running.slot)
  self.store:conclude(run)
  if not running.slot.is_shared then return io.stderr:write "\n" end
  if running.unshown ~= "" then pass_on(running, "\n") end
  io.stderr:write(("[%d] %s after %s%s\n"):format(running.number, run.state, show.duration(seconds), self:time_left()))
end

--- Returns once every run has ended, or after a signal once those that had started have.
---@param study ddprt.Study
---@param store ddprt.Store
---@param machine ddprt.Machine
return function(study, store, machine)
  local fields = { study = study, store = store, machine = machine, running = {}, is_tried = {}, is_said = {} }
  local runner = setmetatable(fields, Runner)
  process.forward_signals(true)
  runner:start_what_fits()
  while next(runner.running) do
    local child, printed, code = process.wait()
    local running = runner.running[child]
    if printed then
      pass_on(running, printed)
    else
      runner.running[child] = nil
      runner:finish(running, code)
      if not process.signal() then runner:start_what_fits() end
    end
  end
  store:save()
  process.forward_signals(false)
end
