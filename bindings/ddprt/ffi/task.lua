--- Tasks: the script, each engine's step, and the coroutines that run hooks. A hook calls `comm:allreduce(t)` with no
--- word of its step, flag or stream, so those are fields of the task that is running. `switch` changes all at once.
local blame = require "ddprt.base.blame"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local library = require "ddprt.ffi.library"

local task = {}

--- What a root communicator shares with all its splits: the state of one rank.
---@class ddprt.RankState
---@field rank integer? nil for the world's, which may not have been joined yet
---@field idle? fun() called in place of blocking, by a host that has other work on this thread
---@field drain? fun() finishes the suspended hook, so that other collectives come after its own on every rank
---@field scope ddprt.GeneratorScope?
---@field totals any the C library's `ddprt_traffic`; the next four are its last readings
---@field payload integer
---@field link integer
---@field host integer
---@field world_collectives integer

---@class ddprt.Traffic
---@field payload integer bytes
---@field link integer
---@field host integer

--- A call of a fused function.
---@class ddprt.Fusion
---@field settle fun(self: ddprt.Fusion, is_for_statistic: boolean?) runs the operations that it has recorded
---@field make_room fun(self: ddprt.Fusion): number comes before a new tensor, and returns its temporaries' bytes

---@class ddprt.Task
---@field rank_state ddprt.RankState
---@field device string where new tensors go
---@field step integer 0 outside a run
---@field bucket integer 0 for none
---@field activity string? the user's function that is running, which must end within the timeout
---@field site string? that function's file and line
---@field flag ddprt.Tensor? the non-finite flag, which its collectives carry
---@field traffic ddprt.Traffic? where its collectives' bytes are counted
---@field seconds number? the time in its collectives, while that is wanted
---@field world_collectives integer how many it has made
---@field on_collective? fun(comm: ddprt.Comm, t: ddprt.Tensor) called before each that has a tensor
---@field is_reducing boolean? whether it is inside `bucket:reduce`
---@field has_waited boolean? for an asynchronous reduction, outside `bucket:reduce`
---@field journal ddprt.Journal?
---@field is_recording boolean? whether the journal keeps what it overwrites
---@field fusion ddprt.Fusion?
---@field hook_stream integer? which of the hooks' streams it uses, if any
---@field thread thread?
---@field may_suspend boolean? whether a wait lets backward go on
---@field stops_at_waits boolean? whether each wait for a collective pauses it, with that handle

---@type ddprt.RankState
task.WORLD = { payload = 0, link = 0, host = 0, world_collectives = 0 }

---@param rank_state ddprt.RankState
---@param device_name string
---@return ddprt.Task
function task.new(rank_state, device_name)
  return { rank_state = rank_state, device = device_name, step = 0, bucket = 0, world_collectives = 0 }
end

task.SCRIPT = task.new(task.WORLD, device.default)
task.current = task.SCRIPT

--- What `resume` returns for a task that is suspended in a wait.
task.WAITING = {}

-- A task's yields start with one of these, which tells them from a hook's own.
local PAUSED, BLOCKED = {}, {}

---@diagnostic disable-next-line: deprecated -- LuaJIT 2.1 has it
local is_yieldable = coroutine.isyieldable

--- Makes a task the current one, and returns the one that was.
---@param entered ddprt.Task
---@return ddprt.Task
function task.switch(entered)
  local left = task.current
  if entered == left then return left end
  -- Recorded operations belong to their task's stream and journal.
  if left.fusion then library.try("fuse", library.C.ddprt_fusion_close()) end
  if entered.fusion then library.try("fuse", library.C.ddprt_fusion_open()) end
  if left.hook_stream then device.use_hook_stream(nil) end
  task.current, left.device = entered, device.default
  device.default = entered.device
  if entered.hook_stream then device.use_hook_stream(entered.hook_stream) end
  if entered.site ~= left.site then blame.fallback = entered.site end
  if entered.activity ~= left.activity then job.watch(entered.activity) end
  job.set_position(entered.step, entered.bucket)
  journal.use(entered.journal, entered.is_recording)
  return left
end

---@param step integer
---@param bucket integer
function task.set_position(step, bucket)
  task.current.step, task.current.bucket = step, bucket
  job.set_position(step, bucket)
end

--- Returns the activity and the site that it replaces.
---@param activity string?
---@param site string?
---@return string?
---@return string?
function task.set_activity(activity, site)
  local self = task.current
  local outer, outer_site = self.activity, self.site
  self.activity, self.site, blame.fallback = activity, site, site
  job.watch(activity)
  return outer, outer_site
end

--- Returns whether the task was recording.
---@param is_recording boolean?
---@return boolean?
function task.set_recording(is_recording)
  local self = task.current
  local was_recording = self.is_recording
  self.is_recording = is_recording
  journal.use(self.journal, is_recording)
  return was_recording
end

--- Gives a task a coroutine, which calls `body(argument)` at the first `resume`.
---@param self ddprt.Task
---@param body function
---@param argument any
function task.spawn(self, body, argument)
  self.thread = coroutine.create(function()
    local is_sound, problem = xpcall(body, blame.explain, argument)
    return not is_sound and problem or nil
  end)
end

--- Whether the caller is the current task's own coroutine, and can yield.
---@return boolean
function task.can_pause()
  local thread = task.current.thread
  return thread ~= nil and thread == coroutine.running() and is_yieldable()
end

--- Makes `resume` return `value`.
---@param value any not nil
function task.pause(value)
  coroutine.yield(PAUSED, value)
end

--- Calls the host's `idle` from outside all tasks' coroutines, since it may yield to the host's own.
---@param idle fun()
local function block(idle)
  if task.can_pause() then return coroutine.yield(BLOCKED, idle) end
  local self = task.current
  idle()
  task.switch(self)
end

--- Runs a task until it pauses, and returns the value that it paused with, or nil at its end. Raises its error.
---@param self ddprt.Task
---@return any
function task.resume(self)
  local outer = task.switch(self)
  local _, signal, value = coroutine.resume(self.thread)
  task.switch(outer)
  if signal == PAUSED then return value end
  if signal == BLOCKED then
    block(value)
    return task.resume(self)
  end
  local has_ended = coroutine.status(self.thread) == "dead"
  self.thread = nil
  if has_ended then return signal and error(signal, 0) end
  blame.raise_at(self.site, "a hook must not call coroutine.yield: collectives suspend it by themselves")
end

--- Lets other work go on until `is_done(subject)`. Where there is none it returns at once, and the caller blocks in C.
---@generic T
---@param is_done fun(subject: T): boolean
---@param subject T?
---@param idle? fun()
function task.wait_until(is_done, subject, idle)
  local self = task.current
  while self.may_suspend and task.can_pause() and not is_done(subject) do
    task.pause(task.WAITING)
  end
  while idle and not is_done(subject) do
    block(idle)
  end
end

--- Comes before reading a device's memory, so that in a hook the wait holds up the hook alone.
---@param handle ffi.cdata* the device
function task.wait_for_device(handle)
  if task.current.fusion then task.current.fusion:settle() end
  task.wait_until(device.is_current_stream_idle, handle)
end

--- Returns `action(...)`, in which a wait does not let backward go on.
---@param action function
---@param ... any
---@return any
---@return any
function task.without_suspending(action, ...)
  local self = task.current
  local may_suspend, stops_at_waits = self.may_suspend, self.stops_at_waits
  self.may_suspend, self.stops_at_waits = false, false
  local first, second = action(...)
  self.may_suspend, self.stops_at_waits = may_suspend, stops_at_waits
  return first, second
end

return task
