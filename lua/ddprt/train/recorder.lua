--- Turns the steps' records into metrics, progress and a summary. Only rank 0 writes and prints.
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local evaluate = require "ddprt.train.evaluate"
local files = require "ddprt.ffi.files"
local job = require "ddprt.ffi.job"
local json = require "ddprt.json"
local new_median = require "ddprt.train.median"
local output = require "ddprt.output"
local tensor = require "ddprt.ffi.tensor"

--- Times and bytes are those of the rank that holds it; the command prints rank 0's.
---@class ddprt.Summary
---@field steps integer
---@field ranks integer
---@field device string
---@field threads integer
---@field parameters integer
---@field seconds number
---@field step_ms number
---@field sync_ms number
---@field exposed_sync_ms number
---@field payload_bytes integer
---@field skipped_steps integer
---@field peak_memory_bytes integer?
---@field compression_error number? the mean over the steps that were measured
---@field loss number? the last step's, as a mean over the ranks
---@field test_accuracy number?
---@field test_loss number?

---@class ddprt.Recorder
---@field package summary ddprt.Summary
---@field package medians table<string, ddprt.Median>
---@field package errors { sum: number, count: integer }
---@field package payload_before integer
---@field package out string?
---@field package metrics ddprt.Output?
---@field package progress ddprt.Progress?
local Recorder = {}
Recorder.__index = Recorder

---@param milliseconds number
---@return number
local function rounded(milliseconds)
  return math.floor(milliseconds * 1e3 + 0.5) / 1e3
end

---@param record ddprt.StepRecord
function Recorder:add(record)
  local summary, line = self.summary, { step = record.step, epoch = record.epoch, lr = record.lr }
  line.loss, line.skipped = record.loss / summary.ranks, record.skips > 0
  line.seconds, line.payload_bytes = rounded(record.seconds), record.payload_bytes
  for name, median in pairs(self.medians) do
    median:add(record[name])
    line[name] = rounded(record[name])
  end
  for _, more in ipairs {
    record.logged,
    record.tested > 0 and evaluate.result(record.tested, record.test_hits, record.test_loss) or {},
  } do
    for name, logged in pairs(more) do
      line[name] = logged
    end
  end
  if record.compression_error and not line.skipped then
    local errors = self.errors
    errors.sum, errors.count = errors.sum + record.compression_error, errors.count + 1
    line.compression_error, summary.compression_error = record.compression_error, errors.sum / errors.count
  end
  summary.steps, summary.seconds = record.step, line.seconds
  summary.loss = line.loss == line.loss and line.loss or nil
  summary.skipped_steps = summary.skipped_steps + (line.skipped and 1 or 0)
  if self.metrics then self.metrics:write(json.encode(line) .. "\n") end
  if self.progress then self.progress:add(line, record.logged, summary.parameters) end
end

---@return integer?
local function peak_memory_bytes()
  local file = io.open "/proc/self/status"
  if not file then return nil end
  local kilobytes = tonumber(file:read("*a"):match "VmHWM:%s*(%d+)")
  file:close()
  return kilobytes and kilobytes * 1024
end

---@param more table<string, any> fields to add
---@return ddprt.Summary
function Recorder:finish(more)
  local summary = self.summary
  for name, median in pairs(self.medians) do
    summary[name] = median:get()
  end
  summary.payload_bytes, summary.peak_memory_bytes = job.traffic() - self.payload_before, peak_memory_bytes()
  for name, field in pairs(more) do
    summary[name] = field
  end
  if self.metrics then
    self.metrics:close()
    local file = output.open_whole(self.out .. "/summary.json")
    file:write(json.encode(summary) .. "\n")
    file:close()
  end
  if self.progress then self.progress:finish(summary) end
  return summary
end

---@param parameters ddprt.NamedShape[]
---@param out string? the folder for metrics.jsonl and summary.json
---@param progress ddprt.Progress?
---@return ddprt.Recorder
return function(parameters, out, progress)
  local world = comm.world()
  local summary = {
    steps = 0,
    ranks = world.size,
    device = device.default,
    threads = device.threads(),
    parameters = 0,
    seconds = 0,
    skipped_steps = 0,
  }
  for _, parameter in ipairs(parameters) do
    summary.parameters = summary.parameters + tensor.count_of(parameter.shape)
  end
  local self = setmetatable({
    summary = summary,
    medians = { step_ms = new_median(), sync_ms = new_median(), exposed_sync_ms = new_median() },
    errors = { sum = 0, count = 0 },
    payload_before = job.traffic(),
    out = out,
    progress = world.rank == 0 and progress or nil,
  }, Recorder)
  if out and world.rank == 0 then
    files.make_folder(out)
    os.remove(out .. "/summary.json") -- an earlier run's would pass for this one's if this one failed
    self.metrics = output.open(out .. "/metrics.jsonl")
  end
  return self
end
