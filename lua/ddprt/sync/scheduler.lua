--- Takes the ready buckets through the policy in one coroutine beside backward: in bucket order, one at a time, each to
--- its end. So the order of collectives is the same on every rank, whatever the timing. On a GPU that is only the order
--- in which their work is queued: each waits for its own bucket alone, and neighbours have different streams.
local device = require "ddprt.ffi.device"
local gradients = require "ddprt.sync.gradients"
local job = require "ddprt.ffi.job"
local next = require("ddprt.base.next").interpreted
local spans = require "ddprt.ffi.spans"
local streams = require "ddprt.ffi.streams"
local task = require "ddprt.ffi.task"
local weighting = require "ddprt.sync.weighting"

local OUT_OF_BUCKETS = {}

---@class ddprt.Scheduler
---@field package scales table<integer, number?> of the buckets that are ready
---@field package marks ddprt.Mark[] on a GPU, where backward had filled each bucket
---@field package context ddprt.Context
---@field package next integer
---@field package task ddprt.Task?
---@field package drain fun()
local Scheduler = {}
Scheduler.__index = Scheduler

---@param self ddprt.Scheduler
local function work(self)
  local context = self.context
  while true do
    while self.scales[self.next] do
      local index, started = self.next, job.seconds()
      context.timer.recording:begin_hook(index)
      if index == 1 then task.current.has_waited = false end
      task.set_position(context.run.step, index)
      if self.marks[index] then streams.begin_hook(index, self.marks[index]) end
      gradients.hand_to_policy(context, index, self.scales[index])
      spans.add("hook", index, started)
      context.timer.in_hooks = context.timer.in_hooks + job.seconds() - started
      self.scales[index], self.next = nil, index + 1
    end
    task.pause(OUT_OF_BUCKETS)
  end
end

---@param self ddprt.Scheduler
---@return ddprt.Task
local function new_task(self)
  local context = self.context
  local hooks = task.new(context.task.rank_state, context.task.device)
  hooks.stage, hooks.flag, hooks.traffic = "gradients", context.flag, context.traffic
  hooks.hook_stream = 1 -- on the CPU too, since a stream has the precision of its products
  hooks.journal, hooks.is_recording = context.rollback.journal, true
  hooks.on_collective = weighting.observer(context)
  task.spawn(hooks, work, self)
  return hooks
end

---@param index integer
---@param scale number
function Scheduler:add(index, scale)
  if self.marks[index] then streams.record(self.marks[index]) end
  self.context.timer.recording:bucket_ready(index)
  self.scales[index] = scale
end

--- Lets the coroutine run until it has nothing to do, or if it `may_suspend`, until it must wait.
---@param may_suspend boolean
function Scheduler:run(may_suspend)
  if not self.scales[self.next] then return end
  local started, timer, hooks = job.seconds(), self.context.timer, self.task
  if not (hooks and hooks.thread) then hooks = new_task(self) end -- an error ends the coroutine
  self.task, hooks.may_suspend, hooks.rank_state.drain = hooks, may_suspend, nil
  timer.recording:set_in_hooks(true)
  if task.resume(hooks) == task.WAITING then hooks.rank_state.drain = self.drain end
  timer.recording:set_in_hooks(false)
  timer.exposed = timer.exposed + job.seconds() - started
end

--- Returns when all the buckets that are ready have been through the policy.
function Scheduler:finish()
  self:run(false)
  self.context.timer.recording:join()
  device.order_compute_after_hooks()
  self.next = 1
end

--- Clears up after a step that an error has ended. Its suspended hook must not go on in the next step.
function Scheduler:recover()
  if self.next == 1 and not next(self.scales) then return end
  if self.task and self.task.thread then self:run(false) end
  self.scales = {}
  self:finish()
end

---@param context ddprt.Context
---@return ddprt.Scheduler
return function(context)
  local self = setmetatable({ context = context, scales = {}, marks = {}, next = 1 }, Scheduler)
  for index = 1, context.task.device == "cpu" and 0 or #context.tensors do
    self.marks[index] = streams.new_mark(context.task.device)
  end
  function self.drain()
    self:run(false)
  end
  return self
end
