--- The synchronisation of a step's gradients and weights. A host gives the engine its communicator, device and memory,
--- and in each step calls `begin_step`, `bucket_ready` for each bucket, `finish_reductions`, its own optimizer, and
--- `after_update`.
---
--- A ready bucket goes down through scheduler.lua (when), gradients.lua (the non-finite check, and the policy),
--- reduce.lua (its weight and mask) and bucket.lua (the hook's call). gradients.lua then decides whether the step is
--- skipped, and optimizer.lua runs an optimizer that is written in Lua. On a GPU, guard.lua lets that decision wait.
local agreement = require "ddprt.sync.agreement"
local average_states = require "ddprt.sync.optimizer_state"
local blame = require "ddprt.base.blame"
local callback = require "ddprt.sync.callback"
local generator = require "ddprt.ffi.generator"
local gradients = require "ddprt.sync.gradients"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local new_bucket = require "ddprt.sync.policy_bucket"
local new_context = require "ddprt.sync.context"
local new_guard = require "ddprt.sync.guard"
local new_run = require "ddprt.sync.run"
local new_scheduler = require "ddprt.sync.scheduler"
local next = require("ddprt.base.next").interpreted
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local weighting = require "ddprt.sync.weighting"

local IN_BACKWARD = "weights cannot change during backward; change them in a policy's on_weights, or in an optimizer"
local COUNTED_TWICE = "step %d has a second backward, but the policy has kept the first one's gradients, and would "
  .. "count them twice: run all but a step's last backward under no_sync()"

--- One rank's.
---@class ddprt.StepMetrics
---@field step integer
---@field epoch integer
---@field lr number
---@field seconds number
---@field step_ms number
---@field sync_ms number
---@field exposed_sync_ms number
---@field payload_bytes integer
---@field link_bytes integer
---@field host_bytes integer its mean over the ranks is the mean over the hosts
---@field compression_error? number
---@field logged table<string, any>

--- For a host whose weights are not in the buckets until somebody asks for them.
---@class ddprt.HostWeights
---@field fetch fun(index: integer) gives a bucket's weights their memory and their values, from now on
---@field digest fun(index: integer): string of those values

---@class ddprt.EngineOptions
---@field comm ddprt.Comm
---@field device string
---@field tensors ddprt.BucketTensors[] in reduction order
---@field hook ddprt.Hook
---@field policy ddprt.Policy
---@field measure_error integer? compare with the exact mean every so many steps
---@field checks_replicas boolean? whether replicas that drift apart unasked are an error
---@field host_weights ddprt.HostWeights?
---@field settles_late boolean? whether the host can do without a step's outcome until it calls `settle`
---@field facts string[]? more that the ranks must agree on

---@class ddprt.Engine
---@field run ddprt.Run
---@field tensors ddprt.BucketTensors[]
---@field context ddprt.Context
---@field outcome ddprt.Outcome the last step's
---@field loss_of (fun(): number)? what `run.loss` will be, while that is on its way
---@field wants_stop boolean whether the policy has called `run.stop` on this rank
---@field logged table<string, any> since the last `take_metrics`
---@field optimizer_nodes? { state: table }[] the host's optimizer's state for each bucket, for `run.average_replicas`
---@field is_optimizer_due boolean? whether a host with no `optimizer_nodes` must now call `average_optimizer`
---@field package metrics table
---@field package scheduler ddprt.Scheduler
---@field package run_started number
local Engine = {}
Engine.__index = Engine

--- Makes the engine's task the current one, and returns its context.
---@param self ddprt.Engine
---@return ddprt.Context
local function enter(self)
  task.switch(self.context.task)
  return self.context
end

---@param self ddprt.Engine
---@param name "on_start"|"on_step"|"on_extend"|"on_finish"
local function tell_policy(self, name)
  local context = self.context
  self.run.seconds = job.seconds() - self.run_started
  if not context.policy[name] then return end
  local started, traffic = spans.now(), context.task.traffic
  context.task.traffic = context.traffic
  callback.call("policy's " .. name, context.policy[name], self.run, context.state)
  context.task.traffic = traffic
  spans.add(name, 0, started)
end

---@param self ddprt.Engine
---@param reason string?
local function protect_weights(self, reason)
  for _, tensors in ipairs(self.tensors) do
    tensor.protect(tensors.weights, reason)
  end
end

--- Call it once the weights are in their buckets.
---@param lr number? the first step's; nil if the policy's state has been restored, so that `on_start` must not run
function Engine:start(lr)
  local context = enter(self)
  task.set_position(self.run.step, 0)
  self.run_started = job.seconds() - self.run.seconds
  if not lr then return end
  self.run.lr = lr
  generator.enter { step = self.run.step, name = "start" }
  context.replicas:before_policy()
  context.timer.recording:set_counting(true) -- its bytes count for the first step too
  tell_policy(self, "on_start")
  context.timer.recording:set_counting(false)
  context.replicas:after_policy()
  generator.enter()
end

---@param self ddprt.Engine
local function open_backward(self)
  self.context:begin_step()
  self.context.rollback:begin()
  protect_weights(self, IN_BACKWARD)
end

---@param self ddprt.Engine
---@return ddprt.Context
local function close_last_backward(self)
  local context = enter(self)
  local own = context.task
  -- A script may have caught an error that ended it.
  if context.guard then context.guard:finish() end
  self.scheduler:recover()
  context.background:complete_gradients()
  own.traffic, own.seconds, own.stage, own.is_reducing = nil, nil, nil, nil
  return context
end

---@param epoch integer
---@param lr number
---@param started number? when the step began, if that was before now
---@param is_last boolean? whether the run is to end with it
function Engine:begin_step(epoch, lr, started, is_last)
  local run, context = self.run, close_last_backward(self)
  if run.is_last_step then
    self:settle()
    generator.enter { step = run.step, name = "" }
    tell_policy(self, "on_extend")
  end
  run.step, run.epoch, run.lr, run.skipped = run.step + 1, epoch, lr, false
  run.is_last_step = is_last == true and context.policy.on_extend ~= nil
  task.set_position(run.step, 0)
  generator.enter { step = run.step, name = "" }
  context.timer:begin_step(started)
  open_backward(self)
end

--- Begins a further backward in the same step, for a host that reduces each micro-batch's running sum.
function Engine:repeat_backward()
  if next(close_last_backward(self).keeps_update) then
    blame.raise_at(blame.origin(self.context.policy.on_gradients), COUNTED_TWICE, self.run.step)
  end
  open_backward(self)
end

--- In place of `set_contribution`, for a host that learns of unused parameters only during backward. Every rank calls
--- it before the first bucket is ready, and again before a bucket is that has any.
---@param unused_names table<string, boolean>
function Engine:set_unused(unused_names)
  self.context.late_unused = unused_names
end

--- Says how many terms this rank's loss is the mean of, and which parameters it does not depend on. It is optional, and
--- comes before the first bucket is ready, on every rank or on none.
---@param count number
---@param unused_names table<string, boolean>
function Engine:set_contribution(count, unused_names)
  local context = enter(self)
  context.contributions.own.count, context.contributions.own.unused = count, unused_names
  if not weighting.expects_average(context) then return end
  task.set_position(self.run.step, 1) -- where a rank with another policy would make this collective
  context.contributions:start(context.comm)
  task.set_position(self.run.step, 0)
end

--- Says that backward has filled a bucket. Its hook starts at the next `advance`.
---@param index integer
---@param scale number? multiplies its gradients first
function Engine:bucket_ready(index, scale)
  self.scheduler:add(index, scale or 1)
end

--- Runs the ready buckets' hooks as far as they go without waiting. A host that calls it during backward gets overlap.
---@param to_end boolean? run each to its end, so that all its collectives have started when this returns
function Engine:advance(to_end)
  self.scheduler:run(not to_end)
  if to_end then self.context.timer.recording:join() end
end

--- Learns what became of the last step. A host that `settles_late` calls it before a bucket is ready.
function Engine:settle()
  if self.context.guard then self.context.guard:settle() end
end

--- A function of its own, because the JIT compiler gives up on one that has a closure.
---@param self ddprt.Engine
---@param action fun(outcome: ddprt.Outcome, first: any, second: any)
---@param first any
---@param second any
local function call_later(self, action, first, second)
  local outcome = self.outcome
  self.context.guard:later(function()
    action(outcome, first, second)
  end)
end

--- Calls a function when this step's outcome is known, which on the CPU is now. It must make no collective.
---@param action fun(outcome: ddprt.Outcome, first: any, second: any)
---@param first any
---@param second any
function Engine:when_settled(action, first, second)
  if self.context.guard then return call_later(self, action, first, second) end
  action(self.outcome, first, second)
end

--- Waits for all hooks. Returns the indexes of the buckets that the optimizer must update: none if the step is known to
--- be skipped.
---@param is_guarded boolean? whether the optimizer may run before that is known
---@return integer[]
function Engine:finish_reductions(is_guarded)
  local context, draining = enter(self), spans.now()
  if context.guard then context.guard:end_backward() end
  self.scheduler:finish()
  local drained = job.seconds()
  context.task.traffic = context.traffic
  local indexes, outcome = gradients.finish(context, is_guarded)
  spans.add("exposed sync", 0, draining)
  self.outcome = outcome
  rawset(self.run, "skipped", outcome.skipped)
  protect_weights(self, nil)
  if context.observers.reduced then context.timer:exclude(context.observers.reduced) end
  context.timer:add_wait(drained)
  return indexes
end

---@param context ddprt.Context
local function hand_weights_to_policy(context)
  local on_weights, step = context.policy.on_weights, context.run.step
  if not on_weights then return end
  for index, bucket in ipairs(context.run.buckets) do
    local started = spans.now()
    task.set_position(step, index)
    callback.call("policy's on_weights", on_weights, bucket, context.state)
    spans.add("on_weights", index, started)
  end
end

--- Reads whether a policy has reduced something that was not finite, after the gradients or asynchronously.
---@param context ddprt.Context
---@return number|fun(): number flag
local function read_late_flag(context)
  if not context.may_have_flagged then return 0 end
  context.late_flag:add(context.flag)
  local flag = context.guard and context.guard.readout:read(context.late_flag) or context.late_flag:item()
  if flag ~= 0 then context.late_flag:fill(0) end
  context.may_have_flagged = false
  return flag
end

---@param outcome ddprt.Outcome
---@param logged table<string, any>
---@param flag number|fun(): number
local function log_zeroed(outcome, logged, flag)
  if type(flag) == "function" then flag = flag() end
  if (flag ~= 0 or not outcome.is_finite) and not outcome.skipped then logged.zeroed = true end
end

--- Call it after the optimizer, in a skipped step too. It runs the policy's `on_weights` and `on_step`.
function Engine:after_update()
  local run, context, started = self.run, enter(self), job.seconds()
  if context.guard then context.guard:finish() end
  local timer = context.timer
  context.replicas:after_optimizer(context.is_reduced, context.differing_calls > 0)
  hand_weights_to_policy(context)
  task.set_position(run.step, 0)
  started = timer:add_wait(started)
  local earlier = timer:exposed_seconds()
  run.sync_seconds = run.sync_seconds + earlier
  tell_policy(self, "on_step")
  context.background:complete_gradients() -- backward needs the buffers
  context.task.traffic = nil
  self:when_settled(log_zeroed, self.logged, read_late_flag(context))
  context.replicas:end_step()
  timer:add_wait(started)
  run.sync_seconds = run.sync_seconds + timer:exposed_seconds() - earlier
  self.metrics = { step = run.step, epoch = run.epoch, lr = run.lr, seconds = run.seconds }
  self.metrics.compression_error = context.error_meter:take()
  timer:fill(self.metrics)
  spans.add("step", 0, timer.started)
end

--- The bytes that hooks, the policy and the optimizer have sent since the last call.
---@return integer payload_bytes
---@return integer link_bytes
---@return integer host_bytes
function Engine:take_traffic()
  local traffic = self.context.traffic
  local payload, link, host = traffic.payload, traffic.link, traffic.host
  traffic.payload, traffic.link, traffic.host = 0, 0, 0
  return payload, link, host
end

---@param outcome ddprt.Outcome
---@param guard ddprt.Guard
---@param metrics ddprt.StepMetrics
local function add_to_metrics(outcome, guard, metrics)
  guard:add_to_metrics(metrics, outcome)
end

--- The last step's metrics, complete once it has settled. What is logged or sent from now on counts for the next.
---@return ddprt.StepMetrics
function Engine:take_metrics()
  local metrics = self.metrics
  metrics.payload_bytes, metrics.link_bytes, metrics.host_bytes = self:take_traffic()
  metrics.logged, self.logged = self.logged, {}
  if self.context.guard then self:when_settled(add_to_metrics, self.context.guard, metrics) end
  return metrics
end

--- Settles the last step, and completes the asynchronous reductions.
function Engine:complete()
  if self.context.guard then self.context.guard:finish() end
  self:settle()
  local recording = self.context.timer.recording
  local was_counting = recording:set_counting(true) -- with no checkpoint, a later step would do this
  enter(self).background:complete()
  recording:set_counting(was_counting)
end

--- The same, as far as one rank can without the others. Returns whether none is left.
---@return boolean
function Engine:complete_alone()
  return enter(self).background:complete_alone()
end

--- The rest of `run.average_replicas`, for a host whose optimizer's state is out of reach while a policy runs.
---@param state table<string, ddprt.Tensor>
function Engine:average_optimizer(state)
  local context = enter(self)
  local traffic = context.task.traffic
  context.task.traffic, self.is_optimizer_due = context.traffic, nil
  average_states(self.run.comm, { state })
  context.task.traffic = traffic
end

--- Hands the thread back to the script, between two steps or after the last.
function Engine:leave()
  enter(self)
  generator.enter()
  task.switch(task.SCRIPT)
end

--- Runs the policy's `on_finish`, and averages the weights that still differ, so that all ranks hold one model.
function Engine:finish()
  self:complete()
  task.set_position(0, 0)
  generator.enter()
  self.context.replicas:check()
  self.run.is_ending = true
  tell_policy(self, "on_finish")
  self:complete()
  self.run.average_weights()
  self:leave()
end

--- The run's `average_weights`, and with the optimizer its `average_replicas`.
---@param self ddprt.Engine
---@param with_optimizer boolean
local function average(self, with_optimizer)
  local context, caller = self.context, task.current
  if with_optimizer then self:settle() end
  local traffic = caller.traffic
  caller.traffic = context.traffic
  context.replicas:average_weights()
  if with_optimizer then
    -- An optimizer that communicates answers for its own state, which may be a shard.
    local of_optimizer = not context.optimizer_communicates and self.optimizer_nodes
    local states = {}
    for index, node in ipairs(context.nodes) do
      states[index] = { optimizer = of_optimizer and of_optimizer[index].state or nil, deferred = node.deferred }
    end
    if context.replicas:average_optimizer(states) and not self.optimizer_nodes then self.is_optimizer_due = true end
    for index, node in ipairs(context.nodes) do
      node.deferred = states[index].deferred
    end
  end
  caller.traffic = traffic
end

---@param options ddprt.EngineOptions
local function agree_on_job(options)
  local given = options.facts or {}
  local facts = table.move(given, 1, #given, 1, {})
  for index, tensors in ipairs(options.tensors) do
    for position, name in ipairs(tensors.names) do
      local shape = tensor.show_shape(tensors.gradients[position]:shape())
      facts[#facts + 1] = ("'%s' of shape %s in bucket %d"):format(name, shape, index)
    end
  end
  agreement.expect_same(options.comm, "the start of the run", facts)
end

--- Every rank of the communicator calls it.
---@param options ddprt.EngineOptions
---@return ddprt.Engine
return function(options)
  agree_on_job(options)
  local self = { tensors = options.tensors, logged = {}, metrics = {}, run_started = 0 }
  self.outcome, self.wants_stop = { skipped = false, is_finite = true }, false
  self.run = new_run(options.comm, {
    log = function(name, value)
      self.logged[name] = value
    end,
    stop = function()
      self.wants_stop = true
    end,
    average = function(with_optimizer)
      average(self, with_optimizer)
    end,
    wait_for = function(name)
      if name == "loss" then return self.loss_of() end
      self:settle()
      return self.outcome.skipped
    end,
  })
  local context = new_context(options, self.run)
  self.context, self.scheduler = context, new_scheduler(context)
  context.guard = options.settles_late and options.device ~= "cpu" and new_guard(self, options.device) or nil
  for index, tensors in ipairs(options.tensors) do
    journal.never_cover(tensors.buffer)
    self.run.buckets[index], context.nodes[index] = new_bucket(context, index)
  end
  return setmetatable(self, Engine)
end
