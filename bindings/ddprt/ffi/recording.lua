--- Records an engine's steps for `--network`: see runtime/internal/recording.h. Until `open`, its methods do nothing.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"

local C, integer = library.C, library.integer

local EVENT_NBYTES = ffi.sizeof "ddprt_recorded"
local WIRES = { [C.DDPRT_F16] = "f16", [C.DDPRT_BF16] = "bf16" }
local EVENTS = {}
for name in ("start wait suspend bucket join end"):gmatch "%S+" do
  EVENTS[C["DDPRT_RECORDED_" .. name:upper()]] = name
end

--- One step's events. It holds until the engine's next event.
---@class ddprt.RecordedStep
---@field step integer
---@field key string the same for steps that differ only in their amounts
---@field count integer
---@field amounts any a `ddprt_recorded_amounts` for each event, from 0
---@field events fun(): ddprt.RecordedEvent[] without their amounts

---@class ddprt.Recording
---@field package comm ddprt.Comm
---@field package handle ffi.cdata*?
---@field package listener fun(step: ddprt.RecordedStep)?
---@field package goes_on boolean? between steps
---@field package ready_at table<integer, number> by bucket
---@field package step ddprt.RecordedStep
local Recording = {}
Recording.__index = Recording

local handle_slot, count_slot = library.new "ddprt_recording *[1]", library.new "int[1]"
local events_slot = library.new "const ddprt_recorded *[1]"
local amounts_slot = library.new "const ddprt_recorded_amounts *[1]"

--- The world's ranks in one of a communicator's splits, at any depth.
---@param whole ddprt.Comm
---@param handle ffi.cdata*
---@return integer[]?
local function members_of(whole, handle)
  if whole._handle == handle then return whole._members end
  for _, part in pairs(whole._parts) do
    local members = part and members_of(part, handle)
    if members then return members end
  end
end

---@param world ddprt.Comm
---@param raw any a `ddprt_recorded`
---@return ddprt.RecordedEvent
local function describe(world, raw)
  local event = { event = EVENTS[raw.kind], number = integer(raw.number) }
  if event.event == "join" or event.event == "end" then event.number = nil end
  if event.event == "start" or event.event == "wait" then event.in_hook = raw.is_in_hook or nil end
  if event.event ~= "start" then return event end
  event.call, event.wire, event.checked = ffi.string(raw.call), WIRES[raw.wire], raw.is_checked
  event.purpose = raw.purpose[0] ~= 0 and ffi.string(raw.purpose) or nil
  event.members = raw.comm ~= world._handle and members_of(world, raw.comm) or nil
  event.cuda, event.ring = raw.is_on_device or nil, raw.suits_nccl or nil
  return event
end

---@param listener fun(step: ddprt.RecordedStep)
---@param goes_on boolean? whether the time and the collectives between two steps belong to the second
function Recording:open(listener, goes_on)
  library.try(nil, C.ddprt_recording_new(handle_slot))
  self.handle, self.listener, self.goes_on = ffi.gc(handle_slot[0], C.ddprt_recording_free), listener, goes_on
end

function Recording:close()
  self:set_counting(false)
  self.handle, self.listener = nil, nil
end

--- Says whether what the rank does from now on belongs to a step. Returns whether it did before.
---@param is_counting boolean
---@return boolean
function Recording:set_counting(is_counting)
  if not self.handle then return false end
  local was_counting = C.ddprt_comm_is_recording(self.comm._handle, self.handle)
  if was_counting ~= is_counting then C.ddprt_comm_record(self.comm._handle, is_counting and self.handle or nil) end
  return was_counting
end

--- With negative seconds, takes out waiting that the recording has counted.
---@param seconds number
function Recording:add_seconds(seconds)
  if self.handle then C.ddprt_recording_add_seconds(self.handle, seconds) end
end

---@param is_in_hooks boolean
function Recording:set_in_hooks(is_in_hooks)
  if self.handle then C.ddprt_recording_set_in_hooks(self.handle, is_in_hooks) end
end

---@param bucket integer
function Recording:bucket_ready(bucket)
  if self.handle then self.ready_at[bucket] = C.ddprt_recording_program_seconds(self.handle) end
end

---@param bucket integer
function Recording:begin_hook(bucket)
  if self.handle then C.ddprt_recording_begin_hook(self.handle, bucket, self.ready_at[bucket] or 0) end
end

--- Says that the program has waited for the hooks so far.
function Recording:join()
  if self.handle then C.ddprt_recording_join(self.handle) end
end

--- Hands the step to the listener.
---@param number integer
function Recording:end_step(number)
  if not self.handle then return end
  self:set_counting(false)
  library.try(nil, C.ddprt_recording_end_step(events_slot, amounts_slot, count_slot, self.handle))
  local step = self.step
  step.step, step.count, step.amounts = number, count_slot[0], amounts_slot[0]
  step.key = ffi.string(events_slot[0], step.count * EVENT_NBYTES)
  self.listener(step)
  if self.goes_on then self:set_counting(true) end
end

---@param world ddprt.Comm a root
---@return ddprt.Recording
return function(world)
  local step = {}
  function step.events()
    local events, raw = {}, ffi.cast("const ddprt_recorded *", step.key) --[[@as any]]
    for index = 1, step.count do
      events[index] = describe(world, raw[index - 1])
    end
    return events
  end
  return setmetatable({ comm = world, ready_at = {}, step = step }, Recording)
end
