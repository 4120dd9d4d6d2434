--- Takes the ready buckets through the policy in one coroutine beside backward: in bucket order, one at a time, each to
--- its end. So the order of collectives is the same on every rank, whatever the timing.
local device = require "ddprt.ffi.device"
local gradients = require "ddprt.sync.gradients"
local job = require "ddprt.ffi.job"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"

local OUT_OF_BUCKETS = {}

---@class ddprt.Scheduler
---@field package context ddprt.Context
---@field package scales table<integer, number?> of the buckets that are ready
---@field package next integer
---@field package task ddprt.Task?
---@field package drain_self fun()
local Scheduler = {}
Scheduler.__index = Scheduler

---@param self ddprt.Scheduler
local function work(self)
  local context = self.context
  while true do
    while self.scales[self.next] do
      local index, started = self.next, job.seconds()
      task.set_position(context.run.step, index)
      device.order_hooks_after_compute()
      gradients.hand_to_policy(context, index, self.scales[index])
      spans.add("hook", index, started)
      context.timer.in_hooks = context.timer.in_hooks + job.seconds() - started
      self.scales[index], self.next = nil, index + 1
    end
    task.pause(OUT_OF_BUCKETS)
  end
end

--- Lets the coroutine run until it has nothing to do, or if it `may_suspend`, until it must wait.
---@param self ddprt.Scheduler
---@param may_suspend boolean
local function resume(self, may_suspend)
  if not self.scales[self.next] then return end
  local started, timer, hooks = job.seconds(), self.context.timer, self.task
  if not (hooks and hooks.thread) then -- an error ends the coroutine
    hooks = gradients.new_task(self.context)
    task.spawn(hooks, function()
      work(self)
    end)
    self.task = hooks
  end
  hooks.may_suspend, hooks.rank_state.drain = may_suspend, nil
  if task.resume(hooks) == task.WAITING then hooks.rank_state.drain = self.drain_self end
  timer.exposed = timer.exposed + job.seconds() - started
end

function Scheduler:begin_step()
  self.next = 1
  if next(self.scales) then self.scales = {} end -- an error ended the last step
end

---@param index integer
---@param scale number
function Scheduler:add(index, scale)
  self.scales[index] = scale
end

--- Goes as far as it can without waiting.
function Scheduler:advance()
  resume(self, true)
end

--- Returns when all the buckets that are ready have been through the policy.
function Scheduler:drain()
  resume(self, false)
end

---@param context ddprt.Context
---@return ddprt.Scheduler
return function(context)
  local self = setmetatable({ context = context, scales = {}, next = 1 }, Scheduler)
  function self.drain_self()
    self:drain()
  end
  return self
end
