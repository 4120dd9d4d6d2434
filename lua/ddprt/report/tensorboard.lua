--- Writes a run's numbers as a TensorBoard event file: TFRecords of the protocol buffer `tensorflow.Event`.
local files = require "ddprt.ffi.files"
local job = require "ddprt.ffi.job"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local text = require "ddprt.report.text"
local tfrecord = require "ddprt.ffi.tfrecord"

--- TensorBoard looks at a file only every few seconds, so a write for each step would buy nothing.
local FLUSH_SECONDS, FLUSH_RECORDS = 1, 256

-- A field starts with its number times 8 plus its wire type.
local WALL_TIME, STEP, FILE_VERSION, SUMMARY, SESSION_LOG = "\9", "\16", "\26", "\42", "\58"
local VALUE, TAG, SIMPLE_VALUE, STATUS_START = "\10", "\10", "\21", "\8\1"

---@class ddprt.Events
---@field package file ddprt.Output
---@field package clock_offset number from the monotonic clock to the time of day
---@field package flushed_at number
---@field package prefixes table<string, string> by name, all of a scalar's bytes but its value
---@field package unwritten string[] records
local Events = {}
Events.__index = Events

---@param number integer
---@return string
local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(128 + number % 128) .. varint(math.floor(number / 128))
end

---@param name string
---@return string
local function prefix_of(name)
  local tag = text.clean(name)
  local fields = TAG .. varint(#tag) .. tag .. SIMPLE_VALUE
  return VALUE .. varint(#fields + 4) .. fields
end

---@param self ddprt.Events
---@param step integer
---@param field string
---@param contents string
local function put_event(self, step, field, contents)
  local time = tfrecord.f64_bytes(job.seconds() + self.clock_offset)
  local event = WALL_TIME .. time .. STEP .. varint(step) .. field .. varint(#contents) .. contents
  table.insert(self.unwritten, tfrecord.frame(event))
end

function Events:flush()
  local records = table.concat(self.unwritten)
  self.unwritten, self.flushed_at = {}, job.seconds()
  self.file:write(records)
end

--- Takes a line of metrics.jsonl. Booleans become 0 and 1, and strings are left out.
---@param line table<string, any>
function Events:add(line)
  local scalars, prefixes = {}, self.prefixes
  for name, value in pairs(line) do
    if name ~= "step" and type(value) ~= "string" then
      prefixes[name] = prefixes[name] or prefix_of(name)
      scalars[#scalars + 1] = prefixes[name] .. tfrecord.f32_bytes(value == true and 1 or value or 0)
    end
  end
  if #scalars > 0 then put_event(self, line.step, SUMMARY, table.concat(scalars)) end
  if #self.unwritten >= FLUSH_RECORDS or job.seconds() - self.flushed_at >= FLUSH_SECONDS then self:flush() end
end

function Events:close()
  self:flush()
  self.file:close()
end

--- TensorBoard reads a folder's files in the order of their names, so a later one's must sort last.
---@param folder string
---@return string
local function new_path(folder)
  local stem, count = ("%s/events.out.tfevents.%010d.ddprt."):format(folder, os.time()), 0
  while files.exists(("%s%04d"):format(stem, count)) do
    count = count + 1
  end
  return ("%s%04d"):format(stem, count)
end

--- Starts a new file in `folder`, which tells TensorBoard to forget what older ones say about the steps to come.
---@param folder string
---@param resumed_step integer? the last step that is kept
---@return ddprt.Events
return function(folder, resumed_step)
  local self = setmetatable({
    file = output.open(new_path(folder)),
    clock_offset = os.time() - job.seconds(),
    prefixes = {},
    unwritten = {},
  }, Events)
  put_event(self, 0, FILE_VERSION, "brain.Event:2")
  put_event(self, (resumed_step or 0) + 1, SESSION_LOG, STATUS_START)
  self:flush()
  return self
end
