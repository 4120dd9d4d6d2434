--- A comparison's folder: what an earlier command left there, and the list of runs as it grows.
local checkpoints = require "ddprt.checkpoint.folder"
local companions = require "ddprt.report.companions"
local description = require "ddprt.report.description"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local manifest = require "ddprt.report.manifest"
local out_lock = require "ddprt.out_lock"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local plan = require "ddprt.cli.comparison.plan"
local read_file = require "ddprt.read_file"
local reads = require "ddprt.cli.reads"
local refuse = require "ddprt.cli.comparison.refuse"
local run_files = require "ddprt.train.run_files"
local run_folder = require "ddprt.report.folder"
local storage = require "ddprt.ffi.storage"
local timeline = require "ddprt.timeline"

---@class ddprt.Store
---@field planned ddprt.Manifest
---@field package study ddprt.Study
---@field package lock ddprt.OutLock
---@field package started ddprt.PlannedRun[] all that have a folder, in the plan or not
---@field package is_outdated table<ddprt.PlannedRun, boolean> those that can neither stay as they are nor go on
local Store = {}
Store.__index = Store

--- The checksum of the files that a run names itself; an expression counts as empty.
---@param job string
---@param run ddprt.PlannedRun
---@return string
local function checksum_of(job, run)
  local texts = {}
  local paths = { job, run.hook or "", run.policy or "" }
  paths[#paths + 1] = run.method
  paths[#paths + 1] = run.optimizer
  for index, path in ipairs(paths) do
    texts[index] = read_file(path) or ""
  end
  return storage.checksum(table.concat(texts, "\0"))
end

---@param run ddprt.PlannedRun
---@return string
function Store:folder_of(run)
  return self.lock:path() .. "/" .. run.folder
end

---@param run ddprt.PlannedRun
---@return boolean
function Store:has_checkpoint(run)
  return #checkpoints.list(self:folder_of(run) .. "/checkpoints") > 0
end

---@param run ddprt.PlannedRun
---@return boolean
function Store:is_complete(run)
  return run.state == "finished" and run.length == self.planned.length
end

--- Makes the plan from all that the runs have read by now.
function Store:replan()
  local usable, is_taken, is_planned = {}, {}, {}
  for _, run in ipairs(self.started) do
    is_taken[run.folder] = true
    if not self.is_outdated[run] then table.insert(usable, run) end
  end
  self.planned.runs = plan.make(self.study, usable, function(name)
    return is_taken[name] or run_folder.is_run(self.lock:path() .. "/" .. name)
  end)
  for _, run in ipairs(self.planned.runs) do
    is_planned[run] = true
  end
  self.planned.left_out = {}
  for _, run in ipairs(self.started) do
    if not is_planned[run] then table.insert(self.planned.left_out, run) end
  end
end

function Store:save()
  manifest.write(self.lock:path(), self.planned)
end

--- Notes that a run is starting, and makes its folder.
---@param run ddprt.PlannedRun
function Store:begin(run)
  local is_known = false
  for _, each in ipairs(self.started) do
    is_known = is_known or each == run
  end
  if not is_known then table.insert(self.started, run) end
  if not self:has_checkpoint(run) then
    run.read = {} -- its code may have been edited since it failed
    reads.clear(self:folder_of(run))
  end
  run.state, run.length, run.seconds = "not started", self.planned.length, nil
  run.checksum = checksum_of(self.planned.job, run)
  self:save()
  folders.make(self:folder_of(run))
end

---@param run ddprt.PlannedRun
function Store:add_reads(run)
  run.read = run.read and plan.union(run.read, reads.noted_in(self:folder_of(run)))
end

--- Notes how a run has ended.
---@param run ddprt.PlannedRun
function Store:conclude(run)
  self:add_reads(run)
  self:replan()
  self:save()
  reads.clear(self:folder_of(run))
end

--- Says why a finished run can neither stay as it is nor go on.
---@param run ddprt.PlannedRun
---@return string?
function Store:problem_of(run)
  local folder = self:folder_of(run)
  local loaded, now = run_folder.read_description(folder .. "/run.json").code, {}
  for path in pairs(loaded or {}) do
    local source = read_file(path)
    now[path] = source and storage.digest(source) or "gone"
  end
  local outdated = description.code_conflicts(loaded, now)
  local problem = run.checksum ~= checksum_of(self.planned.job, run)
      and "the job, hook or policy of %s has been edited since it finished"
    or outdated and "%s ran with other code in %s"
    or not (self:is_complete(run) or self:has_checkpoint(run))
      and "%s has no checkpoint to go on from to another length"
  return problem and problem:format(folder, outdated) or nil
end

--- Takes in a run of the earlier comparison, if it has a folder.
---@param run ddprt.PlannedRun
---@param earlier ddprt.Manifest
function Store:adopt(run, earlier)
  local folder, first_seed = self:folder_of(run), plan.seeds(self.study.flags)[1]
  if not files.exists(folder) then return end
  run.length = run.length or earlier.length
  if first_seed and not run.seed then
    run.seed = run_folder.read_description(folder .. "/run.json").seed or first_seed
  end
  -- With no checkpoint a summary is of the only length that the run has had, even if `compare` died before its end.
  local has_ended = run.state == "finished" or (run.state ~= "failed" and not self:has_checkpoint(run))
  if has_ended then run.state = files.exists(folder .. "/summary.json") and "finished" or "not started" end
  self:add_reads(run)
  table.insert(self.started, run)
end

--- Plans round the runs of an earlier comparison, or raises. It changes no file.
---@param earlier ddprt.Manifest
function Store:resume(earlier)
  local out = self.lock.out
  if earlier.conditions ~= self.planned.conditions then
    local had = earlier.conditions == "" and "no such options" or earlier.conditions
    local has = self.planned.conditions == "" and "none" or self.planned.conditions
    local format = "--resume cannot change how the runs train: %s had %s, and this command has %s. "
      .. "Give the same, or another --out"
    refuse(format, out, had, has)
  end
  if earlier.job ~= self.planned.job then
    refuse("--resume: %s is a comparison of another job, %s", out, earlier.job)
  end
  for _, run in ipairs(earlier.runs) do
    self:adopt(run, earlier)
  end
  for _, run in ipairs(self.started) do
    local has_results = run.state == "finished" or (run.state ~= "failed" and self:has_checkpoint(run))
    if has_results and not plan.has_row_of(self.study, run) then
      local format = "--resume: %s is a comparison of another method, or other hooks, policies or seeds: "
        .. "give those of %s too, or move that folder away"
      refuse(format, out, self:folder_of(run))
    end
  end
  for _, run in ipairs(earlier.left_out) do
    self:adopt(run, earlier)
  end
  self:replan()
  for _, run in ipairs(self.planned.runs) do
    local problem = run.state == "finished" and self:problem_of(run)
    if problem then refuse("--resume: %s: delete that folder to run it again", problem) end
  end
  for _, run in ipairs(self.planned.left_out) do
    self.is_outdated[run] = run.state == "finished" and self:problem_of(run) ~= nil
  end
end

--- Deletes what a run wrote, and its folder if that empties it. Raises if a job is still using it.
---@param folder string
local function remove_run(folder)
  local lock = out_lock.take(folder)
  run_files.clear(folder, false)
  reads.clear(folder)
  for _, name in ipairs(folders.list(folder)) do
    if timeline.is_one(folder .. "/" .. name) then output.remove(folder .. "/" .. name) end
  end
  output.remove(folder .. "/" .. out_lock.NAME)
  lock:release()
  folders.remove_if_empty(folder)
end

--- Removes what an earlier comparison has, and what has a name that this one needs; or raises.
---@param earlier ddprt.Manifest?
function Store:start_afresh(earlier)
  local out, existing = self.lock.out, {}
  local function look(name)
    if files.exists(out .. "/" .. name) then table.insert(existing, name) end
  end
  look "comparison.json"
  look "report.html"
  local own = plan.make(self.study, {}, function()
    return false
  end)
  for _, runs in ipairs { own, earlier and earlier.runs, earlier and earlier.left_out } do
    for _, run in ipairs(runs) do
      look(run.folder)
    end
  end
  if existing[1] and not self.study.flags.overwrite then
    local advice = "give another --out, or --overwrite to replace it" .. (earlier and ", or --resume to go on" or "")
    refuse("%s already has %s: %s", out, existing[1], advice)
  end
  companions.remove(out .. "/report.html")
  -- The list of runs goes last, so that a second try finds them all.
  for index = #existing, 1, -1 do
    local path = out .. "/" .. existing[index]
    if folders.type_of(path) == "folder" then
      remove_run(path)
    else
      output.remove(path)
    end
  end
  self:replan()
end

--- Leaves in the folder only what this comparison keeps of an earlier one, or raises.
---@param study ddprt.Study
---@param lock ddprt.OutLock
---@param planned ddprt.Manifest with no runs yet
---@return ddprt.Store
return function(study, lock, planned)
  local store = setmetatable({ study = study, lock = lock, planned = planned, started = {}, is_outdated = {} }, Store)
  local is_sound, earlier = pcall(manifest.read, lock.out)
  if not (is_sound or study.flags.overwrite) then error(earlier, 0) end
  if study.flags.resume and earlier then
    store:resume(earlier)
  else
    store:start_afresh(is_sound and earlier or nil)
  end
  store:save()
  return store
end
