--- What the ranks tell each other about their steps: losses, test results, a saved file, and a wish to stop. It adds
--- no wait to a step. A report leaves after a step in which all ranks have met anyway, and is read after the next such
--- step, by when it has arrived. Only where they do not meet for 100 steps does it wait.
local comm = require "ddprt.ffi.comm"
local timeline = require "ddprt.timeline"
local values = require "ddprt.ffi.values"

local MOST_STEPS_APART = 100

--- These fields of a record become their sums over the ranks.
local SUMMED = {
  "loss",
  "terms",
  "stops",
  "saves",
  "signals",
  "skips",
  "backoffs",
  "tested",
  "test_labels",
  "test_hits",
  "test_loss",
}

---@class ddprt.Report
---@field package listener fun(record: ddprt.StepRecord)
---@field package on_stop fun()
---@field package unsent ddprt.StepRecord[]
---@field package in_flight ddprt.StepRecord[]
---@field package handle ddprt.Handle?
local Report = {}
Report.__index = Report

---@param records ddprt.StepRecord[]
---@return ddprt.Handle
local function start_sums(records)
  local rows = {}
  for index, record in ipairs(records) do
    rows[index] = {}
    for column, name in ipairs(SUMMED) do
      rows[index][column] = record[name] or 0
    end
  end
  local mine = values.from_lists(rows, "f64", "cpu")
  return comm.overhead_allreduce(comm.world(), "the end of the step", mine, "sum", true)
end

---@param self ddprt.Report
---@param records ddprt.StepRecord[]
---@param handle ddprt.Handle of their sums
local function tell(self, records, handle)
  local sums = handle:wait():totable()
  for index, record in ipairs(records) do
    if not record.is_told then
      for column, name in ipairs(SUMMED) do
        record[name] = sums[index][column]
      end
      record.loss, record.is_told = record.loss / record.terms * comm.world().size, true
      self.listener(record)
    end
  end
end

---@param self ddprt.Report
local function receive(self)
  local records, handle = self.in_flight, self.handle
  if #records == 0 then return end
  self.handle, self.in_flight = nil, {}
  if handle then tell(self, records, handle) end
  for _, record in ipairs(records) do
    if record.stops > 0 then self.on_stop() end
  end
  timeline.advance(#records)
end

---@param self ddprt.Report
local function send(self)
  self.handle, self.in_flight, self.unsent = start_sums(self.unsent), self.unsent, {}
end

--- Hands the listener every record so far, but leaves a wish to stop to take effect when it would have.
function Report:tell_all()
  if self.handle then tell(self, self.in_flight, self.handle) end
  self.handle = nil
  if #self.unsent > 0 then tell(self, self.unsent, start_sums(self.unsent)) end
end

--- After `tell_all`: how many ranks wished to stop in each step whose turn has not come.
---@return table<string, any>
function Report:stops()
  local stops = { unsent = {}, in_flight = {} }
  for queue, counts in pairs(stops) do
    for index, record in ipairs(self[queue]) do
      counts[index] = record.stops
    end
  end
  return stops
end

---@param stops table<string, any>
function Report:restore(stops)
  for _, queue in ipairs { "unsent", "in_flight" } do
    for index, count in ipairs(stops[queue]) do
      self[queue][index] = { stops = count, is_told = true }
    end
  end
end

--- Hands the listener every record so far.
function Report:flush()
  receive(self)
  if #self.unsent > 0 then send(self) end
  receive(self)
end

---@param record ddprt.StepRecord
---@param all_ranks_met boolean in this step
function Report:add(record, all_ranks_met)
  table.insert(self.unsent, record)
  if comm.world().size == 1 or #self.unsent + #self.in_flight >= MOST_STEPS_APART then
    self:flush()
  elseif all_ranks_met then
    receive(self)
    send(self)
  end
end

--- The listener gets each record, in order and at the same moment on every rank.
---@param listener fun(record: ddprt.StepRecord)
---@param on_stop fun()
---@return ddprt.Report
return function(listener, on_stop)
  return setmetatable({ listener = listener, on_stop = on_stop, unsent = {}, in_flight = {} }, Report)
end
