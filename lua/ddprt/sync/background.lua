--- Reductions that outlive their call. Each runs in a coroutine that stops at its first wait for a collective, whether
--- or not that has arrived, and goes on only when its handle is waited for. So timing never reorders collectives.
local blame = require "ddprt.base.blame"
local collective = require "ddprt.ffi.collective"
local generator = require "ddprt.ffi.generator"
local job = require "ddprt.ffi.job"
local rollback = require "ddprt.sync.rollback"
local scheduler = require "ddprt.sync.scheduler"
local spans = require "ddprt.ffi.spans"
local suspend = require "ddprt.ffi.suspend"

---@class ddprt.Reducing
---@field bucket integer
---@field memory ddprt.Memory the policy's, for the bucket
---@field channel string|integer
---@field is_of_gradients boolean it works in the bucket's own buffer
---@field handle ddprt.Handle?
---@field is_done boolean?
---@field recorded_in integer? the step whose skipping would undo it

---@class ddprt.Background
---@field late_meetings integer collectives of all ranks, made by reductions that outlived their step
---@field unflagged_meetings integer those that did not carry a step's flag
---@field package run ddprt.Run
---@field package shared ddprt.Shared
---@field package last_step integer in which a reduction was started
---@field package starts integer how many were, in that step
---@field package pending ddprt.Reducing[] in the order of their starts
---@field package unfinished table<ddprt.Memory, integer?> how many of those each bucket has
local Background = {}
Background.__index = Background

--- Returns a function that runs `action` to its next wait and returns the handle waited for, or nil at its end.
---@param action fun()
---@return fun(): ddprt.Handle?
local function in_stages(action)
  local paused = scheduler.activity()
  local task = coroutine.create(function()
    local is_sound, problem = xpcall(action, blame.explain)
    return not is_sound and problem or nil
  end)
  return function()
    local outer = scheduler.activity()
    scheduler.leave(paused)
    suspend.background = task
    local _, yielded = coroutine.resume(task)
    suspend.background, paused = nil, scheduler.activity()
    scheduler.leave(outer)
    if coroutine.status(task) == "dead" then return yielded and error(yielded, 0) end
    if not collective.is_handle(yielded) then
      blame.raise_at(paused.site, "a hook must not call coroutine.yield: collectives suspend it by themselves")
    end
    return yielded
  end
end

--- Returns a handle whose `wait` gives `result`.
---@param reducing ddprt.Reducing
---@param action fun()
---@param result ddprt.Tensor
---@return ddprt.Handle
function Background:start(reducing, action, result)
  local stage, shared, first_step = in_stages(action), self.shared, self.run.step
  local is_recording = rollback.record(false)
  rollback.record(is_recording)
  reducing.recorded_in = is_recording and first_step or nil
  -- The step's optimizer waits for whatever carries its flag.
  local function advance()
    local started = spans.now()
    local was_counting, was_reducing = shared.traffic:count(true), shared.is_reducing
    local was_recording = rollback.record(is_recording)
    local awaited
    shared.is_reducing = true
    if reducing.is_of_gradients then
      awaited = stage()
    else
      local meetings = select(3, job.traffic())
      awaited = scheduler.without_flag(stage)
      self.unflagged_meetings = self.unflagged_meetings + select(3, job.traffic()) - meetings
    end
    is_recording, shared.is_reducing = rollback.record(was_recording), was_reducing
    shared.traffic:count(was_counting)
    spans.add("asynchronous hook", reducing.bucket, started)
    return awaited
  end
  local awaited, run = advance(), self.run
  local step, epoch, lr = run.step, run.epoch, run.lr
  self.starts = self.last_step == step and self.starts + 1 or 1
  self.last_step = step
  local late_name, memory = "late " .. self.starts, reducing.memory
  self.unfinished[memory] = (self.unfinished[memory] or 0) + 1
  reducing.handle = collective.later(function()
    -- The hook sees the step that it began in, so it cannot tell whether a checkpoint has completed it early.
    local now_step, now_epoch, now_lr, meetings = run.step, run.epoch, run.lr, select(3, job.traffic())
    run.step, run.epoch, run.lr = step, epoch, lr
    is_recording = is_recording and now_step == step
    local outer = generator.enter { step = step, bucket = reducing.bucket, name = late_name }
    while awaited do
      awaited:wait()
      awaited = advance()
    end
    generator.enter(outer)
    run.step, run.epoch, run.lr = now_step, now_epoch, now_lr
    if not reducing.is_of_gradients then
      self.late_meetings = self.late_meetings + select(3, job.traffic()) - meetings
    end
    reducing.is_done, self.unfinished[memory] = true, self.unfinished[memory] - 1
    return result
  end, result)
  table.insert(self.pending, reducing)
  return reducing.handle
end

--- Completes all reductions, or those that `is_wanted` picks.
---@param is_wanted? fun(reducing: ddprt.Reducing): boolean
function Background:complete(is_wanted)
  if #self.pending == 0 then return end
  local left = {}
  for _, reducing in ipairs(self.pending) do
    if not is_wanted or is_wanted(reducing) then reducing.handle:wait() end
    if not reducing.is_done then table.insert(left, reducing) end
  end
  self.pending = left
end

--- Completes a bucket's reduction on one channel, or on all.
---@param memory ddprt.Memory
---@param channel string|integer|nil
function Background:complete_channel(memory, channel)
  if (self.unfinished[memory] or 0) == 0 then return end -- or every bucket would walk every other's
  self:complete(function(reducing)
    return reducing.memory == memory and (channel == nil or reducing.channel == channel)
  end)
end

---@param run ddprt.Run
---@param shared ddprt.Shared
---@return ddprt.Background
return function(run, shared)
  local self = { run = run, shared = shared, pending = {}, unfinished = {}, last_step = 0, starts = 0 }
  self.late_meetings, self.unflagged_meetings = 0, 0
  return setmetatable(self, Background)
end
