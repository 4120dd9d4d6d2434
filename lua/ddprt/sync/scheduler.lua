--- Runs each bucket's function in one coroutine beside backward: in bucket order, one at a time, each to its end. So
--- the order of collectives is the same on every rank, whatever the timing.
local blame = require "ddprt.base.blame"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local spans = require "ddprt.ffi.spans"
local suspend = require "ddprt.ffi.suspend"

local scheduler = {}

--- The user's function that runs now.
---@class ddprt.Activity
---@field text string? for the watchdog
---@field site string? for errors that have no line of their own

---@type ddprt.Activity
local IDLE = {}
local activity = IDLE

---@type table<function, ddprt.Activity>
local activities = setmetatable({}, { __mode = "k" })

---@param next_activity ddprt.Activity
local function switch_to(next_activity)
  activity, blame.fallback = next_activity, next_activity.site
  job.watch(next_activity.text)
end

--- Says that a hook, a policy's function or an optimizer starts. Returns what to hand to `leave`.
---@param role string
---@param callee function
---@return ddprt.Activity
function scheduler.enter(role, callee)
  local known, outer = activities[callee], activity
  if not known then
    local site = blame.origin(callee) or outer.site
    known = { site = site, text = site and ("the %s at %s"):format(role, site) or "the " .. role }
    activities[callee] = known
  end
  switch_to(known)
  return outer
end

---@param outer ddprt.Activity
function scheduler.leave(outer)
  switch_to(outer)
end

---@return ddprt.Activity
function scheduler.activity()
  return activity
end

---@type ddprt.Tensor?
local carried

---@param flag ddprt.Tensor?
local function carry(flag)
  carried = flag
  job.carry_flag(flag)
end

--- Whether the caller is a bucket's function beside backward.
---@return boolean
function scheduler.is_calling()
  return carried ~= nil
end

--- Returns `action()`, whose collectives do not carry the step's flag.
---@generic T
---@param action fun(): T
---@return T
function scheduler.without_flag(action)
  local flag = carried
  carry(nil)
  local result = action()
  carry(flag)
  return result
end

--- Calls a user's function under the watchdog.
---@param role string
---@param callee function
---@param ... any
function scheduler.call(role, callee, ...)
  local outer = scheduler.enter(role, callee)
  local ok, problem = xpcall(callee, blame.explain, ...)
  switch_to(outer) -- or a script that catches the error would later be taken for stuck
  if not ok then error(problem, 0) end
end

---@class ddprt.Scheduler
---@field seconds_running number this step: inside the functions, suspended or not
---@field seconds_exposed number this step: the part of that which backward did not hide
---@field package each fun(index: integer)
---@field package flag ddprt.Tensor
---@field package is_ready boolean[]
---@field package next integer
---@field package task thread?
---@field package paused ddprt.Activity
---@field package around fun(is_running: boolean)
---@field package settle fun()
local Scheduler = {}
Scheduler.__index = Scheduler

---@param self ddprt.Scheduler
local function work(self)
  while true do
    while self.is_ready[self.next] do
      local started = job.seconds()
      job.set_position(job.step, self.next)
      device.order_hooks_after_compute()
      self.each(self.next)
      spans.add("hook", self.next, started)
      self.seconds_running = self.seconds_running + job.seconds() - started
      self.is_ready[self.next], self.next = false, self.next + 1
    end
    coroutine.yield(IDLE)
  end
end

--- Lets the coroutine run until it has nothing to do, or if it `may_suspend`, until it must wait.
---@param self ddprt.Scheduler
---@param may_suspend boolean
local function resume(self, may_suspend)
  if not self.is_ready[self.next] then return end
  local started, outer = job.seconds(), activity
  self.task = self.task or coroutine.create(function()
    return select(2, xpcall(work, blame.explain, self))
  end)
  suspend.task, suspend.settle = may_suspend and self.task or nil, nil
  job.set_position(job.step, self.next)
  carry(self.flag)
  device.use_hook_lane(true)
  switch_to(self.paused)
  self.around(true)

  local _, yielded = coroutine.resume(self.task)

  self.around(false)
  self.paused = activity
  switch_to(outer)
  device.use_hook_lane(false)
  carry(nil)
  job.set_position(job.step, 0)
  suspend.task, suspend.settle = nil, yielded == suspend.WAITING and self.settle or nil
  self.seconds_exposed = self.seconds_exposed + job.seconds() - started
  if yielded == IDLE or yielded == suspend.WAITING then return end
  local task, site = self.task, self.paused.site
  self.task, self.paused, self.is_ready = nil, IDLE, {}
  if coroutine.status(assert(task)) == "dead" then error(yielded, 0) end
  blame.raise_at(site, "a hook must not call coroutine.yield: collectives suspend it by themselves")
end

function Scheduler:begin_step()
  self.next, self.seconds_running, self.seconds_exposed = 1, 0, 0
end

--- Says that backward has filled a bucket.
---@param index integer
function Scheduler:mark_ready(index)
  self.is_ready[index] = true
end

--- Goes as far as it can without waiting. Backward calls it between operations.
function Scheduler:advance()
  resume(self, true)
end

--- Returns when the functions of all the buckets that are ready have.
function Scheduler:drain()
  resume(self, false)
end

---@param each fun(index: integer) what to run for a bucket
---@param flag ddprt.Tensor what its collectives carry round
---@param around fun(is_running: boolean) called whenever the coroutine goes on, and whenever it stops
---@return ddprt.Scheduler
function scheduler.new(each, flag, around)
  local self = setmetatable({ each = each, flag = flag, around = around, is_ready = {}, paused = IDLE }, Scheduler)
  self.settle = function()
    self:drain()
  end
  self:begin_step()
  return self
end

return scheduler
