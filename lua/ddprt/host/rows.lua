--- Brings a host's steps to the recorder, and minds the run's folder. A step's record waits until the next step ends,
--- since the script may still add to it. Records then travel in batches, as a host's collectives are slow.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local json = require "ddprt.json"
local new_exchange = require "ddprt.train.exchange"
local new_out_folder = require "ddprt.train.out_folder"
local new_recorder = require "ddprt.train.recorder"
local out_lock = require "ddprt.out_lock"
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local texts = require "ddprt.ffi.comm_texts"

--- Two batches stay under the number of records at which the exchange waits.
local BATCH_SECONDS, MOST_IN_BATCH = 0.25, 48

local PURPOSE = "the run's folder"

---@class ddprt.SavedRows
---@field id string
---@field unwritten ddprt.StepRecord[] this rank's own, the last step's at the end

---@class ddprt.HostRows
---@field recorder ddprt.Recorder
---@field last ddprt.StepRecord? this rank's own
---@field package id string
---@field package parameters ddprt.NamedShape[]
---@field package out string?
---@field package folder ddprt.OutFolder?
---@field package exchange ddprt.Exchange
---@field package stage "waiting"|"started"|"finished"|"closed" the folder is as it was while it waits
---@field package loaded ddprt.StepRecord[]? the unwritten records before `last`, until the run goes on
---@field package totals ddprt.Totals? of the steps before the unwritten ones, while the recorder has others
---@field package pace integer how many records make a batch
---@field package unsent integer
local Rows = {}
Rows.__index = Rows

---@param record ddprt.StepRecord
---@return ddprt.StepRecord
local function copy_of(record)
  local copy = {}
  for name, value in pairs(record) do
    copy[name] = value
  end
  return copy
end

--- Writes a record with this rank's own loss.
---@param self ddprt.HostRows
---@param record ddprt.StepRecord
local function write_own(self, record)
  record.loss, record.tested = record.loss * comm.world().size, 0
  self.recorder:add(record)
end

--- Whether the folder holds this run. Only rank 0 can tell.
---@param self ddprt.HostRows
---@return boolean
local function is_own_folder(self)
  local about = json.decode(read_file(self.out .. "/run.json") or "")
  return json.is_object(about) and about.id == self.id
end

--- Every rank calls it before each step. Until the first, the script may yet load a state and so go on with a run.
function Rows:expect_started()
  if self.stage == "started" then return end
  if self.stage ~= "waiting" then
    local why = self.stage == "closed" and "a later run has taken over " .. self.out or "the run has finished"
    blame.raise_at(nil, "%s: to go on, load a state or start again", why)
  end
  local loaded = self.loaded
  if self.folder and texts.broadcast(comm.world(), PURPOSE, loaded and is_own_folder(self) and "own" or "") == "" then
    self.folder:expect_fresh()
  end
  self.recorder:start(self.totals, self.id)
  self.stage, self.loaded, self.totals = "started", nil, nil
  for _, record in ipairs(loaded or {}) do
    if self.out then
      self.exchange:add(record, false)
    else
      write_own(self, record)
    end
  end
end

--- Takes the step that has just ended. Every rank calls it.
---@param metrics ddprt.StepMetrics
---@param loss number
---@param is_skipped boolean
---@param had_world_collective boolean
function Rows:add(metrics, loss, is_skipped, had_world_collective)
  local record = metrics --[[@as ddprt.StepRecord]]
  local before = self.last
  record.loss, record.terms, record.skips, record.stops = loss, 1, is_skipped and 1 or 0, 0
  self.last = record
  if not before then return end
  if not self.out then return write_own(self, before) end
  local pace = math.min(math.ceil(BATCH_SECONDS / (record.seconds - before.seconds + 1e-6)), MOST_IN_BATCH)
  local is_due = had_world_collective and self.unsent + 1 >= self.pace
  before.pace, self.unsent = job.rank() == 0 and pace or 0, is_due and 0 or self.unsent + 1
  self.exchange:add(before, is_due)
end

--- Adds to the last step's record. Once the run has finished, rank 0 writes the end of its files again.
---@param more table<string, any>
function Rows:log(more)
  local last = assert(self.last)
  for name, value in pairs(more) do
    if name == "loss" then
      last.loss = value
    else
      last.logged[name] = value
    end
  end
  if not (self.stage == "finished" and self.out and job.rank() == 0) then return end
  local lock = out_lock.take(self.out)
  local is_sound, problem = pcall(function()
    if not is_own_folder(self) then blame.raise_at(nil, "log: %s no longer holds this run", self.out) end
    self.recorder:amend(more)
  end)
  lock:release()
  if not is_sound then error(problem, 0) end
end

--- Writes all but the last step. Every rank calls it.
function Rows:flush()
  self.exchange:flush()
end

--- What a resume needs to go on with no gap. It makes no collective.
---@return ddprt.SavedRows
---@return ddprt.Totals
function Rows:saved()
  local unwritten = self.loaded and { unpack(self.loaded) } or self.exchange:undelivered()
  if self.stage == "started" then self.recorder:sync() end
  unwritten[#unwritten + 1] = self.last
  return { id = self.id, unwritten = unwritten }, self.totals or self.recorder:totals()
end

--- Before the first step.
---@param saved ddprt.SavedRows
---@param totals ddprt.Totals
function Rows:restore(saved, totals)
  for _, record in ipairs(saved.unwritten) do
    record.host_bytes = record.host_bytes or 0 -- an older state has none
  end
  self.id, self.last = saved.id, table.remove(saved.unwritten)
  self.loaded, self.totals = saved.unwritten, totals
end

--- Whether the folder has later steps of this run than the last that was loaded. Every rank calls it.
---@param self ddprt.HostRows
---@return boolean
local function is_behind_folder(self)
  local step = self.last and self.last.step or 0
  local has_later = job.rank() == 0
    and is_own_folder(self)
    and (read_file(self.out .. "/metrics.jsonl") or ""):find(('[{,]"step":%d[,}]'):format(step + 1))
  return texts.broadcast(comm.world(), PURPOSE, has_later and "later" or "") ~= ""
end

--- Writes the last step and the summary. Every rank calls it.
---@param payload_bytes integer sent since the last step
---@param link_bytes integer
---@param host_bytes integer
---@return ddprt.Summary
function Rows:finish(payload_bytes, link_bytes, host_bytes)
  local recorder, last = self.recorder, self.last
  if self.stage == "finished" then return recorder.summary end
  -- A script that loads its best state to evaluate it must not lose the later steps' rows.
  if self.folder and self.loaded and is_behind_folder(self) then
    self:close()
    self.stage, self.out = "waiting", nil
    recorder = new_recorder(self.parameters)
    self.recorder = recorder
  end
  self:expect_started()
  self.exchange:flush()
  self.totals = recorder:totals()
  if last then self.exchange:add(copy_of(last), false) end
  self.exchange:flush()
  recorder:add_traffic(payload_bytes, link_bytes, host_bytes)
  local logged = last and last.logged or {}
  local summary = recorder:finish { test_accuracy = logged.test_accuracy, test_loss = logged.test_loss }
  self.stage = "finished"
  if self.folder then self.folder:close() end
  self.folder = nil
  return summary
end

--- For a run that ends with no `finish`: writes the rest, with this rank's own loss. It makes no collective, and is
--- safe to repeat.
function Rows:close()
  local folder, stage = self.folder, self.stage
  if not folder then return end
  self.folder, self.stage = nil, "closed"
  local is_sound, problem = pcall(function()
    if stage ~= "started" then return end
    local saved, totals = self:saved()
    self.totals = totals
    for _, record in ipairs(saved.unwritten) do
      record = copy_of(record)
      record.logged = copy_of(record.logged)
      record.logged.partial = comm.world().size > 1 or nil
      write_own(self, record)
    end
    self.recorder:close()
  end)
  folder.checkpoints:close()
  if not is_sound then error(problem, 0) end
end

--- Locks `out`. Every rank calls it.
---@param options ddprt.HostOptions
---@return ddprt.HostRows
return function(options)
  local world = comm.world()
  local id, out = texts.broadcast(world, PURPOSE, options.id .. " " .. (options.out or "")):match "^(%S+) (.*)$"
  local self = { id = id, out = out ~= "" and out or nil, stage = "waiting", pace = 1, unsent = 0 }
  self.parameters, self.recorder = options.parameters, new_recorder(options.parameters, self.out)
  local described = { out = self.out, overwrite = options.overwrite } ---@type any
  self.folder = self.out and new_out_folder(described)
  self.exchange = new_exchange(world, function(record)
    self.pace = record.pace
    self.recorder:add(record)
  end, function() end)
  return setmetatable(self, Rows)
end
