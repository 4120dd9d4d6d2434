--- Sums each step's record over the ranks: losses, test results, a saved file, and a wish to stop. It adds no wait to a
--- step. Records leave after a step that had a collective of all ranks anyway, and are read after the next such step,
--- by when they have arrived. It waits only after 100 steps with no such collective. A record that a GPU has yet
--- to complete leaves in the next step, before its hooks, and is read when it would have been.
local comm = require "ddprt.ffi.comm"
local pairs = require "ddprt.base.pairs"
local timeline = require "ddprt.timeline"
local values = require "ddprt.ffi.values"

local MOST_STEPS_APART = 100

---@class ddprt.StepRecord: ddprt.StepMetrics
---@field is_delivered? boolean whether the listener has had it
---@field loss number the mean over all terms, times the ranks
---@field terms number this field and those below are sums over the ranks
---@field stops integer
---@field saves integer of a watched file
---@field signals? integer
---@field skips integer
---@field backoffs? integer the skips that lowered a loss scale
---@field tested? number
---@field test_labels? integer
---@field test_hits? integer
---@field test_loss? number
---@field pace? integer from rank 0 of a host, how many records are to travel together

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
  "pace",
  "host_bytes",
}

---@class ddprt.Exchange
---@field recording ddprt.Recording?
---@field package comm ddprt.Comm
---@field package listener fun(record: ddprt.StepRecord)
---@field package on_stop fun()
---@field package settle fun()? completes the records, if they come incomplete
---@field package put_off fun(self: ddprt.Exchange)?
---@field package unsent ddprt.StepRecord[]
---@field package in_flight ddprt.StepRecord[]
---@field package handle ddprt.Handle?
local Exchange = {}
Exchange.__index = Exchange

---@param self ddprt.Exchange
---@param records ddprt.StepRecord[]
---@return ddprt.Handle
local function start_sums(self, records)
  local rows = {}
  for index, record in ipairs(records) do
    rows[index] = {}
    for column, name in ipairs(SUMMED) do
      rows[index][column] = record[name] or 0
    end
  end
  local mine = values.from_lists(rows, "f64", "cpu")
  return comm.overhead_allreduce(self.comm, "the end of the step", mine, "sum", true)
end

---@param self ddprt.Exchange
---@param records ddprt.StepRecord[]
---@param handle ddprt.Handle of their sums
local function deliver(self, records, handle)
  local sums = handle:wait():totable()
  for index, record in ipairs(records) do
    if not record.is_delivered then
      for column, name in ipairs(SUMMED) do
        record[name] = sums[index][column]
      end
      record.loss, record.is_delivered = record.loss / record.terms * self.comm.size, true
      record.host_bytes = math.floor(record.host_bytes / self.comm.size + 0.5)
      self.listener(record)
    end
  end
end

---@param self ddprt.Exchange
local function receive(self)
  local records, handle = self.in_flight, self.handle
  if #records == 0 then return end
  self.handle, self.in_flight = nil, {}
  if handle then deliver(self, records, handle) end
  for _, record in ipairs(records) do
    if record.stops > 0 then self.on_stop() end
  end
  timeline.advance(#records)
end

---@param self ddprt.Exchange
local function send(self)
  local was_counting = self.recording and self.recording:set_counting(true) -- the next step's collectives wait for it
  self.handle, self.in_flight, self.unsent = start_sums(self, self.unsent), self.unsent, {}
  if self.recording then self.recording:set_counting(was_counting == true) end
end

--- Completes the records, and does what had to wait for that. All ranks call it at the same point.
function Exchange:catch_up()
  if not self.settle then return end
  self.settle()
  local put_off = self.put_off
  self.put_off = nil
  if put_off then put_off(self) end
end

--- Hands the listener every record so far, but leaves a wish to stop to take effect when it would have.
function Exchange:deliver_all()
  self:catch_up()
  if self.handle then deliver(self, self.in_flight, self.handle) end
  self.handle = nil
  if #self.unsent > 0 then deliver(self, self.unsent, start_sums(self, self.unsent)) end
end

--- The records that the listener has not had, which still hold this rank's own numbers.
---@return ddprt.StepRecord[]
function Exchange:undelivered()
  local records = {}
  for _, queue in ipairs { self.in_flight, self.unsent } do
    for _, record in ipairs(queue) do
      records[#records + 1] = not record.is_delivered and record or nil
    end
  end
  return records
end

--- After `deliver_all`: how many ranks wished to stop in each step that has not taken effect yet.
---@return table<string, any>
function Exchange:stops()
  local stops = { unsent = {}, in_flight = {} }
  for queue, counts in pairs(stops) do
    for index, record in ipairs(self[queue]) do
      counts[index] = record.stops
    end
  end
  return stops
end

---@param stops table<string, any>
function Exchange:restore(stops)
  for _, queue in ipairs { "unsent", "in_flight" } do
    for index, count in ipairs(stops[queue]) do
      self[queue][index] = { stops = count, is_delivered = true }
    end
  end
end

--- Hands the listener every record so far.
function Exchange:flush()
  self:catch_up()
  receive(self)
  if #self.unsent > 0 then send(self) end
  receive(self)
end

---@param record ddprt.StepRecord
---@param had_world_collective boolean in this step
function Exchange:add(record, had_world_collective)
  table.insert(self.unsent, record)
  if self.comm.size == 1 and self.settle and record.stops + record.saves + (record.signals or 0) == 0 then
    self.put_off = self.flush
  elseif self.comm.size == 1 or #self.unsent + #self.in_flight >= MOST_STEPS_APART then
    self:flush()
  elseif had_world_collective then
    receive(self)
    self.put_off = self.settle and send
    if not self.settle then send(self) end
  end
end

--- The listener gets each record, in order and at the same moment on every rank.
---@param world ddprt.Comm
---@param listener fun(record: ddprt.StepRecord)
---@param on_stop fun()
---@param settle fun()?
---@return ddprt.Exchange
return function(world, listener, on_stop, settle)
  local self = { comm = world, listener = listener, on_stop = on_stop, settle = settle, unsent = {}, in_flight = {} }
  return setmetatable(self, Exchange)
end
