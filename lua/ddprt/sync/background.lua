--- Asynchronous reductions. Each runs as a task that pauses at its first wait for a collective, whether or not that has
--- arrived, and goes on only when its handle is waited for. So timing never reorders collectives.
local collective = require "ddprt.ffi.collective"
local generator = require "ddprt.ffi.generator"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"

---@class ddprt.AsyncReduction
---@field bucket integer
---@field node ddprt.StateNode the policy's, for the bucket
---@field channel string|integer
---@field is_of_gradients boolean it works in the bucket's own buffer
---@field package task? ddprt.Task
---@field package handle? ddprt.Handle
---@field package go_on? fun(may_hold: boolean)
---@field package is_done? boolean
---@field package recorded_in? integer the step whose skipping would undo it

---@class ddprt.Background
---@field late_collectives integer of all ranks, made by reductions after their first wait
---@field package run ddprt.Run
---@field package traffic ddprt.Traffic
---@field package last_step integer in which a reduction was started
---@field package starts integer how many were, in that step
---@field package pending ddprt.AsyncReduction[] in the order of their starts
---@field package unfinished table<ddprt.StateNode, integer?> how many of those each bucket has
local Background = {}
Background.__index = Background

--- Runs a reduction to its next wait, where its caller is. Returns the handle that it waits for, or nil at its end, and
--- how many collectives of all ranks it made.
---@param reduction ddprt.AsyncReduction
---@return ddprt.Handle?
---@return integer
local function advance(reduction)
  local started, caller, own = spans.now(), task.current, assert(reduction.task)
  own.step, own.bucket, own.stage, own.hook_stream = caller.step, caller.bucket, caller.stage, caller.hook_stream
  -- The optimizer waits for whatever carries the flag, so only the gradients' reduction may.
  own.flag, own.world_collectives = reduction.is_of_gradients and caller.flag or nil, 0
  local awaited = task.resume(own)
  if own.flag then caller.world_collectives = caller.world_collectives + own.world_collectives end
  spans.add("asynchronous hook", reduction.bucket, started)
  return awaited, own.world_collectives
end

--- What a reduction waits for when it has been stopped just before it starts a collective.
local HELD = collective.later(function() end)

local function hold()
  task.pause(HELD)
end

--- Returns HELD if the reduction stops there, and else nil.
---@param self ddprt.Background
---@param reduction ddprt.AsyncReduction
---@param awaited ddprt.Handle?
---@param may_hold boolean
---@return ddprt.Handle?
local function run_to_end(self, reduction, awaited, may_hold)
  while awaited and not (may_hold and awaited == HELD) do
    awaited:wait()
    local made
    awaited, made = advance(reduction)
    if not reduction.is_of_gradients then self.late_collectives = self.late_collectives + made end
  end
  return awaited
end

--- Runs `action` to its first wait. Returns a handle whose `wait` runs the rest, and gives `result`.
---@param reduction ddprt.AsyncReduction
---@param action fun()
---@param result ddprt.Tensor
---@return ddprt.Handle
function Background:start(reduction, action, result)
  local run, caller, node = self.run, task.current, reduction.node
  local own = task.new(caller.rank_state, caller.device)
  own.activity, own.site, own.journal, own.is_recording =
    caller.activity, caller.site, caller.journal, caller.is_recording
  own.traffic, own.is_reducing, own.stops_at_waits = self.traffic, true, true
  task.spawn(own, action)
  local step, epoch, lr = run.step, run.epoch, run.lr
  reduction.task, reduction.recorded_in = own, own.is_recording and step or nil
  local awaited = advance(reduction)
  self.starts, self.last_step = self.last_step == step and self.starts + 1 or 1, step
  self.unfinished[node] = (self.unfinished[node] or 0) + 1
  local scope = { step = step, bucket = reduction.bucket, name = "late " .. self.starts }
  local function go_on(may_hold)
    -- The hook sees the step that it began in, so it cannot tell whether a checkpoint has completed it early.
    local now_step, now_epoch, now_lr, outer = run.step, run.epoch, run.lr, generator.enter(scope)
    run.step, run.epoch, run.lr, own.is_recording = step, epoch, lr, own.is_recording and now_step == step
    local ok, outcome = pcall(run_to_end, self, reduction, awaited, may_hold)
    generator.enter(outer)
    run.step, run.epoch, run.lr = now_step, now_epoch, now_lr
    awaited = ok and outcome or nil
    if not awaited then
      reduction.is_done, self.unfinished[node] = true, self.unfinished[node] - 1
    end
    if not ok then error(outcome, 0) end
  end
  reduction.go_on = go_on
  reduction.handle = collective.later(function()
    if not reduction.is_done then go_on(false) end
    return result
  end, result)
  table.insert(self.pending, reduction)
  return reduction.handle
end

--- Completes all reductions, or those that `is_wanted` picks.
---@param is_wanted? fun(reduction: ddprt.AsyncReduction): boolean
function Background:complete(is_wanted)
  if #self.pending == 0 then return end
  local left = {}
  for _, reduction in ipairs(self.pending) do
    if not is_wanted or is_wanted(reduction) then reduction.handle:wait() end
    if not reduction.is_done then table.insert(left, reduction) end
  end
  self.pending = left
end

--- Takes the reductions as far as they go with no further collective, which one rank may do without the others. Returns
--- whether that completes them all.
---@return boolean
function Background:complete_alone()
  local rank_state, are_done = task.current.rank_state, true
  for _, reduction in ipairs(self.pending) do
    if not reduction.is_done then
      rank_state.drain = hold -- it is called before each collective
      local ok, problem = pcall(reduction.go_on, true)
      rank_state.drain = nil
      if not ok then error(problem, 0) end
      are_done = are_done and reduction.is_done == true
    end
  end
  return are_done
end

--- Completes the reductions that work in the buckets' own buffers.
function Background:complete_gradients()
  if #self.pending == 0 then return end -- as in most steps, which then make no closure
  self:complete(function(reduction)
    return reduction.is_of_gradients
  end)
end

--- Whether the skipping of this step would undo a reduction that is not complete.
---@return boolean
function Background:has_recorded()
  for _, reduction in ipairs(self.pending) do
    if reduction.recorded_in == self.run.step and not reduction.is_done then return true end
  end
  return false
end

--- Completes the reductions that the skipping of this step undoes.
function Background:complete_recorded()
  local step = self.run.step
  self:complete(function(reduction)
    return reduction.recorded_in == step
  end)
end

--- This is a function of its own because the JIT compiler gives up on one that has a closure.
---@param node ddprt.StateNode
---@param channel string|integer|nil
---@return fun(reduction: table): boolean
local function is_on(node, channel)
  return function(reduction)
    return reduction.node == node and (channel == nil or reduction.channel == channel)
  end
end

--- Completes a bucket's reduction on one channel, or on all.
---@param node ddprt.StateNode
---@param channel string|integer|nil
function Background:complete_channel(node, channel)
  if (self.unfinished[node] or 0) == 0 then return end -- or every bucket would walk every other's
  self:complete(is_on(node, channel))
end

---@param run ddprt.Run
---@param traffic ddprt.Traffic
---@return ddprt.Background
return function(run, traffic)
  local self = { run = run, traffic = traffic, pending = {}, unfinished = {} }
  self.last_step, self.starts, self.late_collectives = 0, 0, 0
  return setmetatable(self, Background)
end
