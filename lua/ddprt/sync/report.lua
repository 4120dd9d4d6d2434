--- What the ranks tell each other about their steps: losses, test results, and a wish to stop. It adds no wait to a
--- step. A report leaves after a step in which all ranks have met anyway, and is read after the next such step, by when
--- it has arrived. Only where they do not meet for 100 steps does it wait.
local comm = require "ddprt.ffi.comm"
local values = require "ddprt.ffi.values"

local MOST_STEPS_APART = 100

--- These fields of a record become their sums over the ranks.
local SUMMED = { "loss", "stops", "skips", "tested", "test_hits", "test_loss" }

---@class ddprt.Report
---@field package listener fun(record: ddprt.StepRecord)
---@field package unsent ddprt.StepRecord[]
---@field package in_flight ddprt.StepRecord[]
---@field package handle ddprt.Handle?
local Report = {}
Report.__index = Report

---@param self ddprt.Report
local function receive(self)
  if not self.handle then return end
  local sums, records = self.handle:wait():totable(), self.in_flight
  self.handle, self.in_flight = nil, {}
  for index, record in ipairs(records) do
    for column, name in ipairs(SUMMED) do
      record[name] = sums[index][column]
    end
    self.listener(record)
  end
end

---@param self ddprt.Report
local function send(self)
  local rows = {}
  for index, record in ipairs(self.unsent) do
    rows[index] = {}
    for column, name in ipairs(SUMMED) do
      rows[index][column] = record[name] or 0
    end
  end
  self.handle =
    comm.overhead_allreduce(comm.world(), "the end of the step", values.from_lists(rows, "f64", "cpu"), "sum", true)
  self.in_flight, self.unsent = self.unsent, {}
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
---@return ddprt.Report
return function(listener)
  return setmetatable({ listener = listener, unsent = {}, in_flight = {} }, Report)
end
