--- Lets the host go on before it knows whether a step is skipped, so that a GPU's queue never runs dry.
---
--- The optimizer is queued whatever the flag says. The device then does the skipping: its update kernels read the flag,
--- and other writes to tensors are put back if it is up. The host reads the flag and the step's metrics in one wait, in
--- `settle`, and undoes Lua's side then. That comes after the next forward pass is queued, or as soon as anything could
--- tell the difference. So one rank may settle before another, and nothing that waits for it makes a collective.
local blame = require "ddprt.base.blame"
local journal = require "ddprt.ffi.journal"
local new_rollback = require "ddprt.sync.rollback"
local pairs = require "ddprt.base.pairs"
local streams = require "ddprt.ffi.streams"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

local APART = "step %d was skipped on this rank, but the optimizer communicates, so all ranks must skip together: "
  .. "on_gradients must make a collective of all ranks"

--- What became of a step. Under a guard, `skipped` and `is_finite` are nil until it has settled.
---@class ddprt.Outcome
---@field skipped boolean?
---@field is_finite boolean? whether the gradients were, on every rank that this one reduced them with
---@field traffic ddprt.Traffic? a guarded optimizer's; this and the next count only if the step is not skipped
---@field logged table<string, any>?
---@field overwritten table<string, any>? what had been logged under those names, which counts only if it is
---@field stall number? the seconds for which the device waited for the hooks after backward

--- What is set aside while a guarded optimizer runs.
---@class ddprt.Guarding
---@field outcome ddprt.Outcome
---@field of_hooks ddprt.Postponed
---@field logged table<string, any>
---@field traffic ddprt.Traffic?
---@field communicated boolean
---@field is_flag_shared boolean

---@class ddprt.Guard
---@field readout ddprt.Readout
---@field has_hooks_to_undo boolean
---@field guarding ddprt.Guarding?
---@field package engine ddprt.Engine
---@field package rollback ddprt.Rollback the optimizer's
---@field package flag ddprt.Tensor the step's, as it was after the last hook
---@field package backward_end ddprt.Mark
---@field package hooks_end ddprt.Mark
---@field package actions fun()[]
local Guard = {}
Guard.__index = Guard

--- Has `settle` call a function, after those that it was given before.
---@param action fun()
function Guard:later(action)
  table.insert(self.actions, action)
end

--- Waits for the numbers that are on their way, but for nothing that was queued after them.
function Guard:settle()
  if not self.actions[1] then return end
  self.readout:wait()
  local actions = self.actions
  self.actions = {}
  for _, action in ipairs(actions) do
    action()
  end
end

--- Comes before a policy uses its hooks' state.
function Guard:settle_hooks()
  if self.has_hooks_to_undo then self:settle() end
end

function Guard:end_backward()
  streams.record(self.backward_end)
end

--- Comes after the last hook, in place of reading the flag. Until `finish`, what the engine's task writes is undone if
--- the step is skipped.
---@param undoes_hooks boolean
---@param is_kept boolean whether the policy has kept every bucket's update, so that nothing is undone
---@return ddprt.Outcome
function Guard:begin(undoes_hooks, is_kept)
  local engine, context = self.engine, self.engine.context
  self.flag:copy(context.flag) -- this waits for the collectives that hooks left pending
  streams.record(self.hooks_end)
  local outcome, flag = {}, self.readout:read(self.flag)
  self:later(function()
    outcome.is_finite = flag() == 0
    outcome.skipped = not (outcome.is_finite or is_kept)
    outcome.stall = streams.seconds_between(self.backward_end, self.hooks_end)
    context.timer.recording:add_seconds(-outcome.stall)
  end)
  if is_kept then
    context.rollback:finish()
    return outcome
  end
  journal.undo_if(context.rollback.journal, self.flag, undoes_hooks)
  self.guarding = {
    outcome = outcome,
    of_hooks = context.rollback:postpone(undoes_hooks),
    logged = engine.logged,
    traffic = context.task.traffic,
    communicated = context.optimizer_communicates,
    is_flag_shared = context.contributions:has_all(context.comm),
  }
  outcome.logged, outcome.traffic = {}, {}
  for name in pairs(context.traffic) do
    outcome.traffic[name] = 0
  end
  engine.logged, context.task.traffic, context.task.journal = outcome.logged, outcome.traffic, self.rollback.journal
  self.rollback:begin()
  journal.guard(self.rollback.journal, self.flag)
  task.set_recording(true)
  self.rollback:keep(context.task.rank_state.scope) -- it numbers the generators that the policy makes next
  for _, node in ipairs(context.nodes) do
    self.rollback:keep_deferred(node)
  end
  return outcome
end

--- Calls a function that runs the optimizer on a bucket. Its tensors' copies last no longer than that.
---@param node ddprt.StateNode
---@param optimizer ddprt.Optimizer
---@param update fun(...: any)
---@param ... any
function Guard:run(node, optimizer, update, ...)
  self.rollback:keep_hook(node, optimizer)
  update(...)
  journal.undo_if(self.rollback.journal, self.flag, true)
end

--- Comes after the optimizer, or after an error in it.
function Guard:finish()
  local guarding, engine, context = self.guarding, self.engine, self.engine.context
  if not guarding then return end
  local outer = task.switch(context.task)
  journal.undo_if(self.rollback.journal, self.flag, true)
  local of_hooks, of_optimizer, step = guarding.of_hooks, self.rollback:postpone(true), engine.run.step
  local is_apart = context.optimizer_communicates and not guarding.is_flag_shared
  engine.logged, context.task.traffic, context.task.journal =
    guarding.logged, guarding.traffic, context.rollback.journal
  task.set_recording(nil)
  guarding.outcome.overwritten = {}
  for name in pairs(guarding.outcome.logged) do
    guarding.outcome.overwritten[name], engine.logged[name] = engine.logged[name], nil
  end
  task.switch(outer)
  self.guarding, self.has_hooks_to_undo = nil, of_hooks.has_state
  self:later(function()
    local is_skipped = guarding.outcome.skipped == true
    self.rollback:settle(of_optimizer, is_skipped)
    context.rollback:settle(of_hooks, is_skipped)
    self.has_hooks_to_undo = false
    if is_skipped then context.optimizer_communicates = guarding.communicated end
    if is_skipped and is_apart then blame.raise_at(nil, APART, step) end
  end)
  if of_hooks.is_visible or of_optimizer.is_visible then self:settle() end
end

--- Completes a step's metrics, once it has settled.
---@param metrics ddprt.StepMetrics
---@param outcome ddprt.Outcome
function Guard:add_to_metrics(metrics, outcome)
  local stall_ms = 1e3 * (outcome.stall or 0)
  if stall_ms > metrics.exposed_sync_ms then -- the host's share of it was hidden
    self.engine.run.sync_seconds = self.engine.run.sync_seconds + (stall_ms - metrics.exposed_sync_ms) / 1e3
    metrics.exposed_sync_ms, metrics.sync_ms = stall_ms, math.max(metrics.sync_ms, stall_ms)
  end
  if not outcome.skipped then
    for name, nbytes in pairs(outcome.traffic or {}) do
      metrics[name .. "_bytes"] = metrics[name .. "_bytes"] + nbytes
    end
  end
  for name, value in pairs(outcome.skipped and outcome.overwritten or outcome.logged or {}) do
    if metrics.logged[name] == nil then metrics.logged[name] = value end
  end
  local norm = metrics.logged.gradient_norm
  if type(norm) == "function" then metrics.logged.gradient_norm = norm() end
end

---@param engine ddprt.Engine
---@param on string the device
---@return ddprt.Guard
return function(engine, on)
  return setmetatable({
    engine = engine,
    readout = streams.new_readout(on),
    has_hooks_to_undo = false,
    rollback = new_rollback(true),
    flag = tensor.empty({}, "i32", on),
    backward_end = streams.new_mark(on, true),
    hooks_end = streams.new_mark(on, true),
    actions = {},
  }, Guard)
end
