--- Turns the steps' records into metrics, progress and a summary. Only rank 0 writes and prints.
local comm = require "ddprt.ffi.comm"
local description = require "ddprt.report.description"
local device = require "ddprt.ffi.device"
local evaluate = require "ddprt.train.evaluate"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local generator = require "ddprt.ffi.generator"
local job = require "ddprt.ffi.job"
local json = require "ddprt.json"
local new_durations = require "ddprt.train.durations"
local new_events = require "ddprt.report.tensorboard"
local out_lock = require "ddprt.out_lock"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local reopen_metrics = require "ddprt.resume.metrics"
local settings = require "ddprt.settings"
local tensor = require "ddprt.ffi.tensor"
local writer = require "ddprt.network.writer"

--- Each rank's summary has its own times and bytes; the command prints rank 0's.
---@class ddprt.Summary
---@field steps integer
---@field ranks integer
---@field device string
---@field threads integer
---@field parameters integer
---@field seconds number
---@field step_ms number this and the next two are medians
---@field sync_ms number
---@field exposed_sync_ms number
---@field mean_step_ms number
---@field mean_sync_ms number
---@field mean_exposed_sync_ms number
---@field payload_bytes integer
---@field link_bytes integer what the collectives of that payload put on a link
---@field host_bytes integer what they took out of a host, as a mean over the hosts
---@field link_bits_per_second number? what --link allows each rank
---@field skipped_steps integer
---@field peak_memory_bytes integer?
---@field compression_error number? the mean over the steps that were measured
---@field loss number? the last step's, as a mean over the ranks
---@field signal string? that stopped the run
---@field test_accuracy number?
---@field test_loss number?
---@field test_perplexity number? of a language model
---@field profile table[]? from `bench --profile`

---@class ddprt.Recorder
---@field summary ddprt.Summary
---@field package times table<string, ddprt.Durations>
---@field package errors { sum: number, count: integer }
---@field package out string?
---@field package last_line table?
---@field package old_summary string? of the run before it was resumed, which holds until there is a further step
---@field package update_description fun()?
---@field package metrics ddprt.Output?
---@field package events ddprt.Events?
---@field package recording ddprt.Recording?
---@field package collectives ddprt.CollectivesWriter?
---@field package progress ddprt.Progress?
local Recorder = {}
Recorder.__index = Recorder

---@param milliseconds number
---@return number
local function rounded(milliseconds)
  return math.floor(milliseconds * 1e3 + 0.5) / 1e3
end

---@param fields table
---@param more table
local function add_all(fields, more)
  for name, field in pairs(more) do
    fields[name] = field
  end
end

--- Counts bytes in the totals. A step's come with its record, so this is for what a policy sends outside any step.
---@param payload_bytes integer
---@param link_bytes integer
---@param host_bytes integer
function Recorder:add_traffic(payload_bytes, link_bytes, host_bytes)
  local summary = self.summary
  summary.payload_bytes, summary.link_bytes = summary.payload_bytes + payload_bytes, summary.link_bytes + link_bytes
  summary.host_bytes = summary.host_bytes + host_bytes
end

---@param record ddprt.StepRecord
function Recorder:add(record)
  local summary, line = self.summary, { step = record.step, epoch = record.epoch, lr = record.lr }
  line.loss, line.skipped = record.loss / summary.ranks, record.skips > 0
  line.seconds, line.payload_bytes, line.link_bytes = rounded(record.seconds), record.payload_bytes, record.link_bytes
  line.host_bytes = record.host_bytes
  self:add_traffic(record.payload_bytes, record.link_bytes, record.host_bytes)
  for name, durations in pairs(self.times) do
    durations:add(record[name])
    line[name] = rounded(record[name])
  end
  add_all(line, record.logged)
  if record.tested > 0 then
    add_all(line, evaluate.result(record.tested, record.test_hits, record.test_loss, record.test_labels))
  end
  if record.compression_error and not line.skipped then
    local errors = self.errors
    errors.sum, errors.count = errors.sum + record.compression_error, errors.count + 1
    line.compression_error, summary.compression_error = record.compression_error, errors.sum / errors.count
  end
  summary.steps, summary.seconds = record.step, line.seconds
  summary.loss = line.loss == line.loss and line.loss or nil
  summary.skipped_steps = summary.skipped_steps + (line.skipped and 1 or 0)
  if self.old_summary then output.remove(self.old_summary) end
  self.old_summary, self.last_line = nil, line
  if self.update_description then self.update_description() end
  if self.metrics then self.metrics:write(json.encode(line) .. "\n") end
  if self.events then self.events:add(line) end
  if self.progress then self.progress:add(line, record, summary) end
end

--- What a resumed run needs to sum up the whole.
---@class ddprt.Totals
---@field summary table<string, number>
---@field errors { sum: number, count: integer }
---@field medians table<string, string> the times, in text

local CARRIED =
  { "steps", "seconds", "loss", "skipped_steps", "compression_error", "payload_bytes", "link_bytes", "host_bytes" }

--- Call it before the first step. Until then the folder is as it was.
---@param totals ddprt.Totals? of the checkpoint that the run resumes from
---@param id string? for the description
function Recorder:start(totals, id)
  local summary, out = self.summary, self.out
  if totals then
    for _, name in ipairs(CARRIED) do
      summary[name] = totals.summary[name]
    end
    summary.host_bytes = summary.host_bytes or 0 -- an older checkpoint has none
    for name, durations in pairs(self.times) do
      durations:restore(totals.medians[name])
    end
    self.errors = totals.errors
  end
  local started = settings.started
  started.any, started.with_out, started.resumed =
    true, started.with_out or out ~= nil, started.resumed or totals ~= nil
  if not out or job.rank() > 0 then return end
  self.old_summary = totals and out .. "/summary.json"
  local old = self.old_summary and json.decode(read_file(self.old_summary) or "")
  if json.is_object(old) and old.steps ~= summary.steps then output.remove(out .. "/summary.json") end
  local facts = { seed = generator.seed, ranks = summary.ranks, device = device.default, id = id }
  local path, step = out .. "/metrics.jsonl", totals and summary.steps
  self.update_description = description.write(out, facts, step)
  self.metrics, self.events = step and reopen_metrics(path, step) or output.open(path), new_events(out, step)
end

--- After `start`: keeps the steps' collectives too. Safe to repeat.
---@param recording ddprt.Recording
---@param transport "mpi"|"gloo" PyTorch's steps begin at backward, so there all that lies between two is kept as well
function Recorder:record_collectives(recording, transport)
  if not self.metrics or self.recording then return end
  local collectives = writer.new(function()
    return out_lock.path_of(self.out) .. "/" .. writer.FILE
  end, self.summary.ranks, transport)
  self.recording, self.collectives = recording, collectives
  recording:open(function(step)
    collectives:add(step)
  end, transport == "gloo")
end

---@param self ddprt.Recorder
local function close_collectives(self)
  if not self.recording then return end
  self.recording:close()
  self.collectives:close()
end

--- Returns once every line so far is on the disk.
function Recorder:sync()
  if not self.metrics then return end
  self.events:flush()
  if self.collectives then self.collectives:flush() end
  for _, name in ipairs { "metrics.jsonl", writer.FILE } do
    local path = out_lock.path_of(self.out) .. "/" .. name
    if files.exists(path) then folders.sync(path) end
  end
end

--- The summary of the steps so far.
---@return ddprt.Summary
function Recorder:sum_up()
  local summary = self.summary
  for name, durations in pairs(self.times) do
    summary[name], summary["mean_" .. name] = durations:median(), durations:mean()
  end
  local kilobytes = tonumber((read_file "/proc/self/status" or ""):match "VmHWM:%s*(%d+)")
  summary.peak_memory_bytes = kilobytes and kilobytes * 1024
  return summary
end

---@return ddprt.Totals
function Recorder:totals()
  local errors = { sum = self.errors.sum, count = self.errors.count }
  local totals, summary = { summary = {}, errors = errors, medians = {} }, self:sum_up()
  for _, name in ipairs(CARRIED) do
    totals.summary[name] = summary[name]
  end
  for name, durations in pairs(self.times) do
    totals.medians[name] = durations:serialize()
  end
  return totals
end

---@param more table<string, any> fields to add
---@return ddprt.Summary
function Recorder:finish(more)
  local summary = self:sum_up()
  add_all(summary, more)
  if self.metrics then
    self.update_description()
    close_collectives(self)
    self.metrics:close()
    output.write_whole(out_lock.path_of(self.out) .. "/summary.json", json.encode(summary) .. "\n")
  end
  if self.events then
    self.events:add { step = summary.steps, test_accuracy = summary.test_accuracy, test_loss = summary.test_loss }
    self.events:close()
  end
  if self.progress then self.progress:finish(summary) end
  return summary
end

--- After `finish`, with the folder locked again: adds to the last line, and test results to the summary too.
---@param more table<string, any>
function Recorder:amend(more)
  local line, summary, out = assert(self.last_line), self.summary, assert(self.out)
  add_all(line, more)
  summary.test_accuracy, summary.test_loss = line.test_accuracy, line.test_loss
  reopen_metrics(out .. "/metrics.jsonl", line.step - 1, json.encode(line) .. "\n"):close()
  output.write_whole(out .. "/summary.json", json.encode(summary) .. "\n")
  local events = new_events(out, line.step - 1)
  events:add(line)
  events:close()
end

--- Closes the files of a run that has not finished.
function Recorder:close()
  if not self.metrics then return end
  close_collectives(self)
  self.metrics:close()
  self.events:close()
  self.metrics, self.events = nil, nil
end

---@param parameters ddprt.NamedShape[]
---@param out string? the folder for the files
---@param progress ddprt.Progress?
---@return ddprt.Recorder
return function(parameters, out, progress)
  local world = comm.world()
  local summary = {
    steps = 0,
    ranks = world.size,
    device = device.default,
    threads = device.threads(),
    link_bits_per_second = settings.overrides.link,
    parameters = 0,
    seconds = 0,
    payload_bytes = 0,
    link_bytes = 0,
    host_bytes = 0,
    skipped_steps = 0,
  }
  for _, parameter in ipairs(parameters) do
    summary.parameters = summary.parameters + tensor.count_of(parameter.shape)
  end
  return setmetatable({
    summary = summary,
    times = { step_ms = new_durations(), sync_ms = new_durations(), exposed_sync_ms = new_durations() },
    errors = { sum = 0, count = 0 },
    out = out,
    progress = world.rank == 0 and progress or nil,
  }, Recorder)
end
