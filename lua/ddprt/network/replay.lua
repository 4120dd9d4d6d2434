--- Plays recorded steps again on another network. Every rank is taken to compute as rank 0 did, but each has a clock of
--- its own: ranks leave a tree at different times, and that saves hops in the next collective.
local algorithms = require "ddprt.network.algorithms"
local bit = require "bit"
local tcp = require "ddprt.network.tcp"

local max, min = math.max, math.min

--- The time at the end of each step lies on the line through these points, which begin with step 0.
---@alias ddprt.StepTimes { steps: integer[], seconds: number[] }

--- The lists have an entry for each rank, from 1.
---@class ddprt.Replay
---@field net ddprt.Network
---@field ranks integer
---@field now number[] where each rank's thread is
---@field hidden number[] how far backward has got ahead, while hooks were suspended
---@field queue number[] when its last collective ends
---@field depths integer[] in a binomial tree
---@field ends table<integer, number[]> of the collectives that have not been waited for, by their number in the run
---@field spare number[][]
---@field window number TCP's, of every connection
---@field starts integer before this step
---@field skipped_seconds number of steps that were not played, which the clocks leave out
---@field times ddprt.StepTimes
---@field parts table<ddprt.RecordedEvent, ddprt.CollectivePart[]> of those with the same bytes in every step

---@param ranks integer
---@param value number
---@return number[]
local function filled(ranks, value)
  local list = {}
  for rank = 1, ranks do
    list[rank] = value
  end
  return list
end

---@param self ddprt.Replay
---@param ranks integer
---@param now number
local function start_ranks(self, ranks, now)
  self.ranks, self.now, self.queue, self.hidden = ranks, filled(ranks, now), filled(ranks, now), filled(ranks, 0)
  self.ends, self.spare, self.depths, self.window = {}, {}, { 0 }, tcp.FIRST_WINDOW_NBYTES
  for rank = 1, ranks - 1 do
    self.depths[rank + 1] = self.depths[bit.band(rank, rank - 1) + 1] + 1
  end
end

--- Moves each of the first `size` ranks' times from the start of a part to its end.
---@param self ddprt.Replay
---@param times number[]
---@param size integer
---@param part ddprt.CollectivePart
local function pass(self, times, size, part)
  local latest, second, seconds, idle = 0, 0, part.seconds, 0
  if part.block then
    idle, self.window = tcp.slow_start(self.net, self.window, part.block, size - 1)
  end
  for rank = 1, size do
    local time = times[rank] + (part.is_tree and self.depths[rank] * seconds or 0)
    latest, second = max(latest, time), max(second, min(latest, time))
  end
  for rank = 1, size do
    local time = times[rank]
    times[rank] = part.is_tree and latest + self.depths[rank] * seconds
      or idle + max(time + part.own_seconds, (time == latest and second or latest) + seconds)
  end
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
  local times, queue = table.remove(self.spare) or {}, self.queue
  for rank = 1, self.ranks do
    local member = (rank - 1) % size + 1
    times[member] = max(self.now[rank], queue[rank], rank > size and times[member] or 0)
  end
  for _, part in ipairs(parts) do
    pass(self, times, size, part)
  end
  -- A send holds up later work only while it takes the link, and a receive not at all.
  local busy = algorithms.is_pairwise(event.call) and tcp.link_seconds(self.net, amount_in(event.bytes, use), 0)
  for rank = 1, self.ranks do
    times[rank] = times[(rank - 1) % size + 1]
    queue[rank] = busy and max(self.now[rank], queue[rank]) + busy or times[rank]
  end
  self.ends[self.starts + event.number] = times
end

---@param self ddprt.Replay
---@param event ddprt.RecordedEvent
local function wait(self, event)
  local number, now, hidden = self.starts + event.number, self.now, self.hidden
  local times = self.ends[number]
  if not times then return end -- it began before a resume
  for rank = 1, self.ranks do
    local waited = max(times[rank] - now[rank], 0)
    now[rank], hidden[rank] = now[rank] + waited, hidden[rank] + (event.event == "suspend" and waited or 0)
  end
  self.ends[number], self.spare[#self.spare + 1] = nil, times
end

--- Backward and the hooks share a thread. So what a suspended hook waits is taken off the computing that follows, until
--- the program itself needs the hooks to have ended.
---@param self ddprt.Replay
---@param event ddprt.RecordedEvent
---@param repeats integer
local function compute(self, event, repeats)
  local now, hidden = self.now, self.hidden
  local in_hooks, in_program = repeats * (event.hook_ms or 0) / 1e3, repeats * (event.compute_ms or 0) / 1e3
  local is_beside_backward = event.in_hook or event.event == "suspend" or event.event == "bucket"
  for rank = 1, self.ranks do
    local done = min(hidden[rank], in_program)
    now[rank], hidden[rank] = now[rank] + in_hooks + in_program - done, is_beside_backward and hidden[rank] - done or 0
  end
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

--- Once this many steps in a row have repeated the one before, the rest of their kind are taken to do so too.
local STEADY_STEPS = 3

--- Whether a step has moved every clock on by the same time, from where `before` had them. It updates `before`.
---@param self ddprt.Replay
---@param before number[]
---@return boolean
local function has_repeated(self, before)
  local seconds, is_even = self.now[1] - (before[1] or 0), true
  for index = 1, 2 * self.ranks do
    local time = self.now[index] or self.queue[index - self.ranks]
    is_even = is_even and before[index] ~= nil and math.abs(time - before[index] - seconds) <= 1e-6 * seconds
    before[index] = time
  end
  return is_even
end

---@param events ddprt.RecordedEvent[]
---@return boolean communicates
---@return boolean varies whether its bytes differ from step to step
local function look_over(events)
  local communicates, varies = false, false
  for _, event in ipairs(events) do
    communicates = communicates or event.event == "start" or event.event == "wait" or event.event == "suspend"
    varies = varies or type(event.bytes) == "table" or type(event.received_bytes) == "table"
  end
  return communicates, varies
end

---@param self ddprt.Replay
---@param count integer steps since the last point
local function add_point(self, count)
  local steps, seconds = self.times.steps, self.times.seconds
  steps[#steps + 1], seconds[#seconds + 1] = steps[#steps] + count, self.now[1] + self.skipped_seconds
end

--- Plays steps of one pattern, but only as many as it takes to know the rest.
---@param self ddprt.Replay
---@param events ddprt.RecordedEvent[]
---@param transport string
---@param earlier integer the pattern's uses before these
---@param count integer
local function play_steps(self, events, transport, earlier, count)
  local communicates, varies = look_over(events)
  if not communicates then
    for _, event in ipairs(events) do
      compute(self, event, count)
    end
    return add_point(self, count)
  end
  local steady, before = 0, {}
  for done = 1, count do
    local began = self.now[1]
    play_step(self, events, transport, earlier + done)
    add_point(self, 1)
    steady = done < count and not varies and has_repeated(self, before) and steady + 1 or 0
    if steady == STEADY_STEPS then
      self.skipped_seconds = self.skipped_seconds + (count - done) * (self.now[1] - began)
      return add_point(self, count - done)
    end
  end
end

---@param blocks ddprt.RecordedBlock[] from step 1, with no gap
---@param net ddprt.Network
---@return ddprt.StepTimes
return function(blocks, net)
  local self = { net = net, ranks = 0, now = { 0 }, starts = 0, skipped_seconds = 0 } ---@type any
  self.times = { steps = { 0 }, seconds = { 0 } }
  for _, block in ipairs(blocks) do
    if block.ranks ~= self.ranks then start_ranks(self, block.ranks, self.now[1]) end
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
