--- Plays recorded steps again on another network. Every rank is taken to compute and to send as rank 0 did.
local algorithms = require "ddprt.network.algorithms"
local tcp = require "ddprt.network.tcp"

local max, min = math.max, math.min

--- The time at the end of each step lies on the line through these points, which begin with step 0.
---@alias ddprt.StepTimes { steps: integer[], seconds: number[] }

---@class ddprt.Replay
---@field net ddprt.Network
---@field ranks integer
---@field now number where the rank's thread is
---@field hidden number how far backward has got ahead, while hooks were suspended
---@field queue number when its last collective ends
---@field ends table<integer, number> of the collectives that have not been waited for, by their number in the run
---@field window number TCP's, of every connection
---@field starts integer before this step
---@field skipped_seconds number of steps that were not played, which the clocks leave out
---@field times ddprt.StepTimes
---@field parts table<ddprt.RecordedEvent, ddprt.CollectivePart[]> of those with the same bytes in every step

---@param self ddprt.Replay
---@param ranks integer
local function start_ranks(self, ranks)
  self.ranks, self.queue, self.hidden, self.ends, self.window = ranks, self.now, 0, {}, tcp.FIRST_WINDOW_NBYTES
end

---@param amount integer|integer[]|nil
---@param use integer
---@return integer
local function amount_in(amount, use)
  return type(amount) == "table" and amount[use] or amount or 0 --[[@as integer]]
end

--- Collectives run one at a time. The ranks outside a group are taken to be in others like it.
---@param self ddprt.Replay
---@param event ddprt.RecordedEvent
---@param transport string
---@param use integer of the event's pattern, in its block
local function start(self, event, transport, use)
  local size, parts = event.members and #event.members or self.ranks, self.parts[event]
  if not parts then
    local sent, received = amount_in(event.bytes, use), amount_in(event.received_bytes, use)
    parts = algorithms.parts(self.net, transport, size, event, sent, received)
    if type(event.bytes) ~= "table" and type(event.received_bytes) ~= "table" then self.parts[event] = parts end
  end
  local began = max(self.now, self.queue)
  local ends = began
  for _, part in ipairs(parts) do
    local idle = 0
    if part.block then
      idle, self.window = tcp.slow_start(self.net, self.window, part.block, size - 1)
    end
    ends = ends + idle + part.seconds
  end
  -- A send holds up later work only while it takes the link, and a receive not at all.
  local busy = algorithms.is_pairwise(event.call) and tcp.link_seconds(self.net, amount_in(event.bytes, use), 0)
  self.queue, self.ends[self.starts + event.number] = busy and began + busy or ends, ends
end

---@param self ddprt.Replay
---@param event ddprt.RecordedEvent
local function wait(self, event)
  local number = self.starts + event.number
  local waited = max((self.ends[number] or 0) - self.now, 0) -- it has no end if it began before a resume
  self.now, self.ends[number] = self.now + waited, nil
  if event.event == "suspend" then self.hidden = self.hidden + waited end
end

--- Backward and the hooks share a thread. So what a suspended hook waits is taken off the computing that follows, until
--- the program itself needs the hooks to have ended.
---@param self ddprt.Replay
---@param event ddprt.RecordedEvent
---@param repeats integer
local function compute(self, event, repeats)
  local in_hooks, in_program = repeats * (event.hook_ms or 0) / 1e3, repeats * (event.compute_ms or 0) / 1e3
  local is_beside_backward = event.in_hook or event.event == "suspend" or event.event == "bucket"
  local done = min(self.hidden, in_program)
  self.now, self.hidden = self.now + in_hooks + in_program - done, is_beside_backward and self.hidden - done or 0
end

---@param self ddprt.Replay
---@param events ddprt.RecordedEvent[]
---@param transport string
---@param use integer
local function play_step(self, events, transport, use)
  local starts = 0
  for _, event in ipairs(events) do
    compute(self, event, 1)
    if event.event == "start" then
      start(self, event, transport, use)
      starts = starts + 1
    elseif event.event == "wait" or event.event == "suspend" then
      wait(self, event)
    end
  end
  self.starts = self.starts + starts
end

--- Once this many steps in a row have repeated the one before, beyond those that a collective stays under way for, the
--- rest of their kind are taken to do so too.
local STEADY_STEPS = 3

---@param events ddprt.RecordedEvent[]
---@return boolean communicates
---@return number steady_steps infinite if its bytes vary, or if it leaves more and more collectives under way
local function look_over(events)
  local starts, waits, earliest, varies = 0, 0, 1, false
  for _, event in ipairs(events) do
    if event.event == "start" then
      starts = starts + 1
    elseif event.event == "wait" or event.event == "suspend" then
      waits, earliest = waits + 1, min(earliest, event.number)
    end
    varies = varies or type(event.bytes) == "table" or type(event.received_bytes) == "table"
  end
  local may_repeat = starts > 0 and starts == waits and not varies
  return starts + waits > 0, may_repeat and STEADY_STEPS + math.ceil((1 - earliest) / starts) or math.huge
end

---@param self ddprt.Replay
---@param count integer steps since the last point
local function add_point(self, count)
  local steps, seconds = self.times.steps, self.times.seconds
  steps[#steps + 1], seconds[#seconds + 1] = steps[#steps] + count, self.now + self.skipped_seconds
end

--- Plays steps of one pattern, but only as many as it takes to know the rest.
---@param self ddprt.Replay
---@param events ddprt.RecordedEvent[]
---@param transport string
---@param earlier integer the pattern's uses before these
---@param count integer
local function play_steps(self, events, transport, earlier, count)
  local communicates, steady_steps = look_over(events)
  if not communicates then
    for _, event in ipairs(events) do
      compute(self, event, count)
    end
    return add_point(self, count)
  end
  local steady, took = 0, 0
  for done = 1, count do
    local began, backlog, window = self.now, self.queue - self.now, self.window
    play_step(self, events, transport, earlier + done)
    add_point(self, 1)
    local change = math.abs(self.queue - self.now - backlog) + math.abs(self.now - began - took)
    took = self.now - began
    steady = done < count and change <= 1e-6 * took and self.window == window and steady + 1 or 0
    if steady == steady_steps then
      self.skipped_seconds = self.skipped_seconds + (count - done) * took
      return add_point(self, count - done)
    end
  end
end

---@param blocks ddprt.RecordedBlock[] from step 1, with no gap
---@param net ddprt.Network
---@return ddprt.StepTimes
return function(blocks, net)
  local self = { net = net, ranks = 0, now = 0, starts = 0, skipped_seconds = 0 } ---@type any
  self.times = { steps = { 0 }, seconds = { 0 } }
  for _, block in ipairs(blocks) do
    if block.ranks ~= self.ranks then start_ranks(self, block.ranks) end
    local uses = {}
    self.parts = {}
    for _, run in ipairs(block.order) do
      local index, count = run[1], run[2]
      play_steps(self, block.patterns[index], block.transport, uses[index] or 0, count)
      uses[index] = (uses[index] or 0) + count
    end
  end
  return self.times
end
