--- Drives an engine in the job's world: it allocates the buckets, runs the Lua optimizer between the engine's
--- verbs, reloads watched files, and has the ranks exchange each step's record.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local device = require "ddprt.ffi.device"
local lay_out = require "ddprt.sync.layout"
local new_engine = require "ddprt.sync.engine"
local new_exchange = require "ddprt.train.exchange"
local new_optimizer = require "ddprt.sync.optimizer"
local new_watcher = require "ddprt.watch"
local say = require "ddprt.say"
local show = require "ddprt.show"
local snapshot = require "ddprt.sync.snapshot"
local tensor = require "ddprt.ffi.tensor"

---@class ddprt.StepperOptions
---@field parameters ddprt.NamedShape[] in model order
---@field bucket_mb number
---@field bucket_of? fun(name: string): any
---@field hook ddprt.Hook
---@field policy ddprt.Policy
---@field optimizer ddprt.Optimizer?
---@field clip_norm number?
---@field measure_error integer?
---@field checks_replicas boolean?
---@field settles_late boolean? whether the host calls `catch_up` in each step
---@field facts string[]?
---@field tensors ddprt.BucketTensors[]? a host's own buckets
---@field host_weights ddprt.HostWeights?
---@field listener fun(record: ddprt.StepRecord) gets each step's record once all ranks have added to it

--- This rank's part of a step's record.
---@alias ddprt.StepCounts { terms: number?, signals: integer? }

---@class ddprt.Outcome
---@field has_lowered_scale boolean? the loss scale

---@class ddprt.Stepper
---@field engine ddprt.Engine
---@field optimizer ddprt.OptimizerRunner?
---@field watcher ddprt.Watcher?
---@field is_stopped boolean whether a policy has stopped the run; the same on all ranks
---@field package exchange ddprt.Exchange
---@field package world_collectives integer at the end of the last step
local Stepper = {}
Stepper.__index = Stepper

---@param lr number? see the engine's `start`
function Stepper:start(lr)
  self.world_collectives = self.engine.context:world_collectives()
  self.engine:start(lr)
end

--- Takes the engine's arguments.
---@param epoch integer
---@param lr number
---@param started number?
---@param is_last boolean?
function Stepper:begin_step(epoch, lr, started, is_last)
  if self.watcher and self.watcher.is_due then
    self.engine.context.timer.recording:set_counting(false)
    self.engine:complete() -- a reduction ends under the code that began it
    self.watcher:reload(self.engine.logged)
    started = nil
  end
  self.engine:begin_step(epoch, lr, started, is_last)
end

--- Learns what became of the last step, and sends its record. All ranks call it before a step's first bucket is ready.
function Stepper:catch_up()
  self.exchange:catch_up()
end

--- The rest of a step, once all buckets are ready.
function Stepper:update()
  local indexes = self.engine:finish_reductions(self.optimizer and self.optimizer.is_guarded)
  if self.optimizer then self.optimizer:update(indexes) end
  self.engine:after_update()
end

--- Closes the step's record.
---@param counts ddprt.StepCounts
---@param test ddprt.TestSums? this rank's part of an evaluation after the step
function Stepper:end_step(counts, test)
  self:share(self.engine:take_metrics(), counts, test)
end

---@param outcome ddprt.Outcome
---@param record ddprt.StepRecord
---@param loss number|fun(): number
local function complete_record(outcome, record, loss)
  record.loss = (type(loss) == "function" and loss() or loss) * record.terms
  record.skips, record.backoffs = outcome.skipped and 1 or 0, outcome.skipped and outcome.has_lowered_scale and 1 or 0
end

--- Hands a step's metrics to the ranks' exchange.
---@param metrics ddprt.StepMetrics
---@param counts ddprt.StepCounts
---@param test ddprt.TestSums?
function Stepper:share(metrics, counts, test)
  local engine, run, record = self.engine, self.engine.run, metrics --[[@as ddprt.StepRecord]]
  record.terms, record.signals, record.stops = counts.terms or 1, counts.signals, engine.wants_stop and 1 or 0
  if test then
    record.tested, record.test_labels, record.test_hits, record.test_loss =
      test.count, test.labels, test.hits, test.loss
  end
  engine:when_settled(complete_record, record, rawget(run, "loss") or engine.loss_of)
  record.saves = self.watcher and self.watcher:has_news() and 1 or 0
  local before = self.world_collectives
  self.world_collectives = engine.context:world_collectives()
  self.exchange:add(record, self.world_collectives > before)
end

--- A whole step on gradients that are in the buckets already. The ranks start it together, so that it can be timed.
---@param lr number
---@param profile ddprt.Profile?
function Stepper:step_filled(lr, profile)
  device.synchronize()
  comm.overhead_allreduce(self.engine.run.comm, "the start of the step", tensor.empty(0, "f32", "cpu"), "sum")
  self:begin_step(1, lr)
  for index = 1, #self.engine.tensors do
    self.engine:bucket_ready(index)
  end
  if profile then
    profile:step(self.update, self)
  else
    self:update()
  end
  self:end_step {}
end

--- Returns once every asynchronous reduction is complete, and the listener has had every step.
function Stepper:flush()
  self.engine:complete()
  self.exchange:flush()
  self.engine:leave()
end

--- Why the job's hook has no part in the run, if no rank has called it. Every rank calls it.
---@param self ddprt.Stepper
---@return string?
local function why_hook_is_idle(self)
  local run, context = self.engine.run, self.engine.context
  if run.step == 0 or comm.on_any_rank(run.comm, "the end of the run", context.has_called_hook) then return end
  local format = "was never called in %s: the policy makes its own collectives or has its own hooks, or the run ended "
    .. "before its turn"
  return format:format(show.counted(run.step, "step"))
end

--- Raises if no rank has called the job's hook, since the run's figures would pass for the hook's. Every rank calls it.
---@param what string how the hook was given
function Stepper:expect_hook_called(what)
  local why, format = why_hook_is_idle(self), "%s %s. Leave it out, or have the policy call bucket:reduce"
  if why then blame.raise_at(blame.origin(self.engine.context.hook), format, what, why) end
end

--- Whether the job's hook is the exact mean, which a policy may leave out with no loss.
---@return boolean
function Stepper:has_default_hook()
  return (declare.made(self.engine.context.hook) or {}).name == "allreduce"
end

--- In place of `expect_hook_called`, for a run that may mean to leave its hook out.
function Stepper:warn_of_idle_hook()
  local why = not self:has_default_hook() and why_hook_is_idle(self)
  if why then say("warning: the hook %s", why) end
end

--- The engine's snapshot, with the optimizer's state and any wish to stop. Every rank calls it, between two steps.
---@param is_alone boolean? whether the other ranks may not be calling it; the wishes may then be this rank's own
---@return table
function Stepper:snapshot(is_alone)
  local saved = snapshot.take(self.engine) --[[@as table]]
  if not is_alone then self.exchange:deliver_all() end
  saved.optimizer, saved.stop = self.optimizer and self.optimizer.nodes, self.exchange:stops()
  saved.stop.is_stopped = self.is_stopped
  return saved
end

--- For a stepper that has not started. What `saved` lacks stays fresh.
---@param saved table
function Stepper:restore(saved)
  snapshot.restore(self.engine, saved)
  if self.optimizer then snapshot.refill(self.optimizer.nodes, saved.optimizer) end
  if not saved.stop then return end
  self.is_stopped = saved.stop.is_stopped
  self.exchange:restore(saved.stop)
end

--- Every rank calls it.
---@param options ddprt.StepperOptions
---@return ddprt.Stepper
return function(options)
  local engine = new_engine {
    comm = comm.world(),
    device = device.default,
    host_weights = options.host_weights,
    tensors = options.tensors or lay_out(options.parameters, options.bucket_mb, options.bucket_of),
    hook = options.hook,
    policy = options.policy,
    measure_error = options.measure_error,
    checks_replicas = options.checks_replicas,
    settles_late = options.settles_late,
    facts = options.facts,
  }
  local self = setmetatable({ engine = engine, is_stopped = false, world_collectives = 0 }, Stepper)
  self.optimizer = options.optimizer and new_optimizer(engine, options.optimizer, options.clip_norm)
  self.watcher = new_watcher(options.hook, options.policy, options.optimizer)
  self.exchange = new_exchange(engine.run.comm, function(record)
    if record.saves > 0 then self.watcher.is_due = true end
    options.listener(record)
  end, function()
    self.is_stopped = true
  end, engine.context.guard and function()
    engine:settle()
  end)
  self.exchange.recording = engine.context.timer.recording
  return self
end
