--- Ordering a GPU's streams, and reading its numbers late. See internal/streams.h.
local device = require "ddprt.ffi.device"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local task = require "ddprt.ffi.task"

local C, try = library.C, library.try

local streams = {}

--- A point in the compute stream.
---@alias ddprt.Mark ffi.cdata*

---@param on string
---@param is_timed boolean?
---@return ddprt.Mark
function streams.new_mark(on, is_timed)
  local slot = library.new "ddprt_mark *[1]"
  try(nil, C.ddprt_mark_new(slot, device.open(on), is_timed == true))
  return ffi.gc(slot[0], C.ddprt_mark_free)
end

---@param mark ddprt.Mark
function streams.record(mark)
  try(nil, C.ddprt_mark_record(mark))
end

local seconds = library.new "double[1]"

---@param first ddprt.Mark
---@param second ddprt.Mark
---@return number
function streams.seconds_between(first, second)
  try(nil, C.ddprt_mark_seconds_between(seconds, first, second))
  return seconds[0]
end

--- Moves the current task to a bucket's stream, which waits for the bucket.
---@param index integer
---@param ready ddprt.Mark
function streams.begin_hook(index, ready)
  task.current.hook_stream = (index - 1) % C.DDPRT_HOOK_STREAMS + 1
  device.use_hook_stream(task.current.hook_stream)
  try(nil, C.ddprt_mark_begin_hook(ready))
end

local SLOTS = 64

--- Numbers on their way to the host. They are counted from 0, and take turns in the slots.
---@class ddprt.Readout
---@field package handle ffi.cdata*
---@field package on string
---@field package started integer
---@field package arrived integer
---@field package readings table<integer, { value: number? }> those that have not arrived
local Readout = {}
Readout.__index = Readout

--- Waits for the first `count` numbers.
---@param self ddprt.Readout
---@param count integer
local function wait_for(self, count)
  if count <= self.arrived then return end
  local handle, last = self.handle, (count - 1) % SLOTS
  task.wait_until(function()
    return C.ddprt_readout_has_arrived(handle, last)
  end)
  try(nil, C.ddprt_readout_wait(handle, last))
  for number = self.arrived, count - 1 do
    self.readings[number].value, self.readings[number] = C.ddprt_readout_value(handle, number % SLOTS), nil
  end
  self.arrived = math.max(self.arrived, count)
end

--- Queues the reading of a tensor's one element, as it is now. Returns a function that waits for it.
---@param scalar ddprt.Tensor
---@return fun(): number
function Readout:read(scalar)
  local number, reading = self.started, {}
  if scalar:device() == self.on then
    wait_for(self, number + 1 - SLOTS)
    try(nil, C.ddprt_readout_start(self.handle, number % SLOTS, scalar))
    self.started, self.readings[number] = number + 1, reading
  else
    reading.value = scalar:item()
  end
  return function()
    if not reading.value then wait_for(self, number + 1) end
    return reading.value
  end
end

function Readout:wait()
  wait_for(self, self.started)
end

---@param on string
---@return ddprt.Readout
function streams.new_readout(on)
  local slot = library.new "ddprt_readout *[1]"
  try(nil, C.ddprt_readout_new(slot, device.open(on), SLOTS))
  local self = { handle = ffi.gc(slot[0], C.ddprt_readout_free), on = on, started = 0, arrived = 0, readings = {} }
  return setmetatable(self, Readout)
end

--- How many labels are not `ignored`, if the host knows that without asking their device.
---@param labels ddprt.Tensor
---@param ignored integer
---@return integer?
function streams.count_labels(labels, ignored)
  local count = C.ddprt_tensor_count_labels(labels, ignored)
  return count >= 0 and count or nil
end

--- Returns a function that gives `learn(t)`, which it calls again only when a tensor on a GPU has been written since.
---@generic T
---@param learn fun(t: ddprt.Tensor): T
---@return fun(t: ddprt.Tensor): T
---@return fun(t: ddprt.Tensor): T? recall which gives only what is known
function streams.remembering(learn)
  local known = setmetatable({}, { __mode = "k" })
  local function recall(t)
    local entry = known[t]
    return entry and entry.version == C.ddprt_tensor_version(t) and not C.ddprt_tensor_is_pinned(t) and entry.learnt
      or nil
  end
  local function remember(t)
    local learnt = recall(t) or learn(t)
    local version = C.ddprt_tensor_version(t) -- which is 0 once it is closed
    if version > 0 and t:device() ~= "cpu" then known[t] = { version = version, learnt = learnt } end
    return learnt
  end
  return remember, recall
end

return streams
