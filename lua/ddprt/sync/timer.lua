--- A step's clocks. All times are in seconds.
local job = require "ddprt.ffi.job"
local new_recording = require "ddprt.ffi.recording"
local task = require "ddprt.ffi.task"

---@class ddprt.StepTimer
---@field started number
---@field in_hooks number from the start of each bucket's `on_gradients` to its end, suspended or not
---@field exposed number the part of that which backward did not hide
---@field after_backward number in the non-finite check, the optimizer's collectives and the policy
---@field recording ddprt.Recording
---@field package excluded number
local Timer = {}
Timer.__index = Timer

---@param started number?
function Timer:begin_step(started)
  self.started, self.in_hooks, self.exposed, self.after_backward, self.excluded = started or job.seconds(), 0, 0, 0, 0
  self.recording:set_in_hooks(false) -- an error may have ended the last step's
  self.recording:set_counting(true)
end

--- Runs an observer, and takes its time out of the step's. It does not suspend, or backward would be taken out too.
---@param action fun(...: any): any
---@param ... any
---@return any
function Timer:exclude(action, ...)
  local started, was_counting = job.seconds(), self.recording:set_counting(false)
  local result = task.without_suspending(action, ...)
  self.recording:set_counting(was_counting)
  self.excluded = self.excluded + job.seconds() - started
  return result
end

--- Adds the time since `started` to `after_backward`, and returns the present time.
---@param started number
---@return number
function Timer:add_wait(started)
  local now = job.seconds()
  self.after_backward = self.after_backward + now - started
  return now
end

--- The synchronisation that backward has not hidden, so far in this step.
---@return number
function Timer:exposed_seconds()
  return self.exposed + self.after_backward - self.excluded
end

---@param metrics ddprt.StepMetrics
function Timer:fill(metrics)
  metrics.sync_ms = 1e3 * (self.in_hooks + self.after_backward - self.excluded)
  metrics.exposed_sync_ms = 1e3 * self:exposed_seconds()
  metrics.step_ms = 1e3 * (job.seconds() - self.started - self.excluded)
  self.recording:end_step(metrics.step)
end

---@param world ddprt.Comm
---@return ddprt.StepTimer
return function(world)
  local self = setmetatable({ recording = new_recording(world) }, Timer)
  self:begin_step()
  return self
end
