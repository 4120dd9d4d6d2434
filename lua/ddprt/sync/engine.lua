--- A step's synchronisation, whatever makes the gradients: screening, the policy and its hook, and the optimizer.
local agreement = require "ddprt.sync.agreement"
local builtin = require "ddprt.builtin"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local generator = require "ddprt.ffi.generator"
local gradients = require "ddprt.sync.gradients"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local lay_out = require "ddprt.sync.layout"
local new_bucket = require "ddprt.sync.policy_bucket"
local new_error_meter = require "ddprt.sync.error_meter"
local new_report = require "ddprt.sync.report"
local new_run = require "ddprt.sync.run"
local new_shared = require "ddprt.sync.shared"
local new_watcher = require "ddprt.watch"
local rollback = require "ddprt.sync.rollback"
local scheduler = require "ddprt.sync.scheduler"
local screen = require "ddprt.sync.screen"
local spans = require "ddprt.ffi.spans"
local suspend = require "ddprt.ffi.suspend"
local tensor = require "ddprt.ffi.tensor"
local unused = require "ddprt.sync.unused"
local weighting = require "ddprt.sync.weighting"

---@class ddprt.StepRecord
---@field step integer
---@field epoch integer
---@field lr number
---@field seconds number
---@field step_ms number
---@field sync_ms number
---@field exposed_sync_ms number
---@field payload_bytes integer
---@field link_bytes integer
---@field logged table<string, any>
---@field is_told? boolean whether the listener has had it
---@field compression_error? number
---@field loss number the mean over all terms, times the ranks
---@field terms number this field and those below are sums over the ranks
---@field stops integer
---@field saves integer of a watched file
---@field signals? integer
---@field skips integer
---@field backoffs integer the skips that lowered a loss scale
---@field tested? number
---@field test_labels? integer
---@field test_hits? integer
---@field test_loss? number

---@class ddprt.EngineOptions
---@field parameters ddprt.NamedShape[] in model order
---@field hook ddprt.Hook
---@field policy ddprt.Policy
---@field optimizer ddprt.Optimizer?
---@field clip_norm number?
---@field bucket_mb number
---@field bucket_of? fun(name: string): any
---@field measure_error integer? compare with the exact mean every so many steps
---@field planned_steps integer?
---@field steps_per_epoch integer?
---@field checks_replicas boolean? whether replicas that drift apart unasked are an error
---@field facts string[]? more that the ranks must agree on
---@field listener fun(record: ddprt.StepRecord) gets each step's record once all ranks have added to it

---@class ddprt.Engine
---@field run ddprt.Run
---@field contents ddprt.Contents[]
---@field scheduler ddprt.Scheduler
---@field has_finite_gradients boolean in the last step, on every rank that this one reduced them with
---@field is_stopped boolean the same on all ranks
---@field observers { filled: fun(index: integer)?, reduced: fun()? } called outside the times
---@field shared ddprt.Shared
---@field memories ddprt.Memory[] the policy's for each bucket, with its hooks'
---@field package seconds_untimed number this step
---@field options ddprt.EngineOptions
---@field report ddprt.Report
---@field watcher ddprt.Watcher?
---@field state table the policy's
---@field optimizer_buckets ddprt.Bucket[]
---@field record ddprt.StepRecord
---@field package wants_stop boolean
---@field package marks { run: number, step: number, meetings: integer }
local Engine = {}
Engine.__index = Engine

--- The step fills in the rest.
---@return table
local function new_record()
  return { logged = {} }
end

---@param self ddprt.Engine
local function agree_on_job(self)
  local given = self.options.facts or {}
  local facts = table.move(given, 1, #given, 1, {})
  for index, contents in ipairs(self.contents) do
    for place, name in ipairs(contents.names) do
      facts[#facts + 1] = ("'%s' of shape %s in bucket %d"):format(
        name,
        tensor.show_shape(contents.gradients[place]:shape()),
        index
      )
    end
  end
  agreement.expect_same("the start of the run", facts)
end

---@param self ddprt.Engine
---@param name "on_start"|"on_step"|"on_finish"
local function tell_policy(self, name)
  local callee = self.options.policy[name]
  self.run.seconds = job.seconds() - self.marks.run
  if not callee then return end
  local started, was_counting = spans.now(), self.shared.traffic:count(true)
  scheduler.call("policy's " .. name, callee, self.run, self.state)
  self.shared.traffic:count(was_counting)
  spans.add(name, 0, started)
end

--- Runs something that only looks on, so that the step's times leave it out.
---@param self ddprt.Engine
---@param action fun(...: any)
---@param ... any
local function untimed(self, action, ...)
  local task, background, started = suspend.task, suspend.background, job.seconds()
  suspend.task, suspend.background = nil, nil -- or the time that backward then took would be left out too
  action(...)
  suspend.task, suspend.background = task, background
  self.seconds_untimed = self.seconds_untimed + job.seconds() - started
end

--- How many collectives all ranks have made. Those that an asynchronous reduction makes late are left out, since a
--- checkpoint would move them to another step.
---@param self ddprt.Engine
---@return integer
local function meetings(self)
  return select(3, job.traffic()) - self.shared.background.late_meetings
end

--- Call it once the weights are in their buckets.
---@param lr number? the first step's; nil if the policy has been restored, and so has started long ago
function Engine:start(lr)
  local marks = self.marks
  marks.meetings = meetings(self)
  marks.run = job.seconds() - self.run.seconds
  if not lr then return end
  self.run.lr = lr
  generator.enter { step = self.run.step, name = "start" }
  self.shared.replicas:before_policy()
  tell_policy(self, "on_start")
  self.shared.replicas:after_policy()
  generator.enter()
end

---@param epoch integer
---@param lr number
---@param started number? when the step began, if that was before now
---@param is_last boolean? whether the run is to end with it
function Engine:begin_step(epoch, lr, started, is_last)
  local run, shared = self.run, self.shared
  local catch_up = self.options.policy.on_extend or builtin.catch_ups[self.options.policy.on_start]
  if shared.has_put_off and catch_up then
    local was_counting = shared.traffic:count(true)
    generator.enter { step = run.step, name = "" }
    scheduler.call("policy's on_step", catch_up, run, self.state)
    shared.traffic:count(was_counting)
  end
  shared.has_put_off, shared.is_last_step = false, is_last == true and catch_up ~= nil
  run.is_last_step = shared.is_last_step
  shared.has_put_off = shared.is_last_step and self.options.policy.on_extend ~= nil
  if self.watcher and self.watcher.is_due then
    shared.background:complete() -- a reduction ends under the code that began it
    self.watcher:reload(self.record.logged)
    started = nil
  end
  run.step, run.epoch, run.lr, run.skipped = run.step + 1, epoch, lr, false
  self.marks.step, self.seconds_untimed = started or job.seconds(), 0
  job.set_position(run.step, 0)
  generator.enter { step = run.step, name = "" }
  self.record.terms = 1
  shared:begin_step(self.options.policy)
  rollback.begin()
  self.scheduler:begin_step()
  self:protect_weights "weights cannot change during backward; change them in a policy's on_weights, or in an optimizer"
end

--- Says how many terms this rank's loss is the mean of, and which parameters it does not depend on. It comes before the
--- first bucket is ready, on every rank or on none.
---@param count number
---@param unused_names table<string, boolean>
function Engine:set_contribution(count, unused_names)
  local shared = self.shared
  shared.contributions:set(count, unused_names)
  self.record.terms = count
  if shared.only_reduces and weighting.trains_apart(shared.hook) or not shared.only_reduces and shared.streak < 2 then
    return
  end
  job.set_position(self.run.step, 1) -- where a rank with another policy would make this collective
  shared.contributions:start(self.run.comm)
  job.set_position(self.run.step, 0)
end

---@param reason string?
function Engine:protect_weights(reason)
  for _, contents in ipairs(self.contents) do
    tensor.protect(contents.weights, reason)
  end
end

--- Runs the optimizer on a bucket.
---@param self ddprt.Engine
---@param index integer
local function optimize(self, index)
  local shared, bucket, contents = self.shared, self.optimizer_buckets[index], self.contents[index]
  local started, met = spans.now(), meetings(self)
  local saved = shared.unused[index] and unused.save_weights(contents, shared.unused[index])
  job.set_position(self.run.step, index)
  scheduler.call("optimizer", self.options.optimizer, bucket, bucket:state())
  shared.has_optimizer_met = meetings(self) > met
  local names = shared.unused[index] or {} -- fewer by now, if the optimizer has reduced the gradients
  if shared.has_optimizer_met and not shared.is_averaged[index] then -- so it has the other ranks' gradients too
    shared.contributions:join(index, self.run.comm)
    names = shared.contributions:unused(index)
  end
  if saved then unused.restore_weights(contents, saved, names) end
  spans.add("optimizer", index, started)
end

--- Runs the policy's `on_weights` on every bucket.
---@param self ddprt.Engine
local function hand_weights_to_policy(self)
  local on_weights, step = self.options.policy.on_weights, self.run.step
  if not on_weights then return end
  for index, bucket in ipairs(self.run.buckets) do
    local started = spans.now()
    job.set_position(step, index)
    scheduler.call("policy's on_weights", on_weights, bucket, self.state)
    spans.add("on_weights", index, started)
  end
end

--- Whether a policy has reduced something that was not finite, since the optimizer's turn or asynchronously.
---@param shared ddprt.Shared
---@return boolean
local function has_zeroed(shared)
  local is_up = shared.has_screened and shared.late_flag:add(shared.flag):item() ~= 0
  if is_up then shared.late_flag:fill(0) end
  shared.has_screened = false
  return is_up
end

--- Call it when backward has marked every bucket ready. It ends with the policy's `on_step`.
function Engine:update()
  local run, scheduled, shared, replicas = self.run, self.scheduler, self.shared, self.shared.replicas
  local draining = spans.now()
  scheduled:drain()
  local drained = job.seconds()
  shared.traffic:count(true)
  device.order_compute_after_hooks()
  local updated, is_finite = gradients.conclude(self)
  spans.add("exposed sync", 0, draining)
  run.skipped, self.has_finite_gradients = #updated < #self.contents, is_finite
  self:protect_weights(nil)
  if self.observers.reduced then untimed(self, self.observers.reduced) end
  local waited = job.seconds() - drained
  shared.stage, collective.seconds = "optimizer", 0
  for _, index in ipairs(self.options.optimizer and updated or {}) do
    optimize(self, index)
  end
  waited, shared.stage, collective.seconds = waited + collective.seconds, false, nil
  local optimized = job.seconds()
  replicas:after_optimizer(shared.is_reduced, shared.differing_calls > 0)
  hand_weights_to_policy(self)
  job.set_position(run.step, 0)
  local earlier = run.sync_seconds + scheduled.seconds_exposed
  run.sync_seconds = earlier + waited + job.seconds() - optimized - self.seconds_untimed
  tell_policy(self, "on_step")
  shared.background:complete(gradients.are_reduced_by) -- backward needs the buffer
  shared.traffic:count(false)
  if (has_zeroed(shared) or not is_finite) and not run.skipped then run.log("zeroed", true) end
  replicas:end_step()
  local record, now = self.record, job.seconds()
  waited = waited + now - optimized - self.seconds_untimed
  run.sync_seconds = earlier + waited
  record.sync_ms = 1e3 * (scheduled.seconds_running + waited)
  record.exposed_sync_ms = 1e3 * (scheduled.seconds_exposed + waited)
  record.step_ms = 1e3 * (now - self.marks.step - self.seconds_untimed)
  record.compression_error = shared.error_meter:take()
  spans.add("step", 0, self.marks.step)
end

--- A whole step on gradients that are in the buckets already. The ranks start it together, so that it can be timed.
---@param lr number
function Engine:step_filled(lr)
  device.synchronize()
  comm.overhead_allreduce(self.run.comm, "the start of the step", tensor.empty(0, "f32", "cpu"), "sum")
  self:begin_step(1, lr)
  for index = 1, #self.contents do
    self.scheduler:mark_ready(index)
  end
  self:update()
  self:end_step()
end

--- Closes the step's record.
---@param test ddprt.TestSums? this rank's part of an evaluation after the step
function Engine:end_step(test)
  local run, record, marks = self.run, self.record, self.marks
  local met = meetings(self)
  record.step, record.epoch, record.lr, record.seconds = run.step, run.epoch, run.lr, run.seconds
  record.loss = run.loss * record.terms
  record.payload_bytes, record.link_bytes = self.shared.traffic:take()
  record.stops, record.skips = self.wants_stop and 1 or 0, run.skipped and 1 or 0
  record.saves = self.watcher and self.watcher:has_news() and 1 or 0
  if test then
    record.tested, record.test_labels, record.test_hits, record.test_loss =
      test.count, test.labels, test.hits, test.loss
  end
  self.record = new_record()
  self.report:add(record, met > marks.meetings)
  marks.meetings = met
end

--- Returns once every asynchronous reduction is complete, and the listener has had every step.
function Engine:flush()
  self.shared.background:complete()
  self.report:flush()
  job.set_position(0, 0)
  generator.enter()
end

--- Runs the policy's `on_finish`, and averages the weights that still differ, so that all ranks hold one model. Returns
--- what was sent after the last step.
---@return integer payload_bytes
---@return integer link_bytes
function Engine:finish()
  self:flush()
  self.shared.replicas:check()
  self.run.is_ending = true
  tell_policy(self, "on_finish")
  self.shared.background:complete()
  self.run.average_weights()
  return self.shared.traffic:take()
end

--- The run's `average_weights`, and its `average_replicas`.
---@param self ddprt.Engine
---@param with_optimizer boolean
local function average(self, with_optimizer)
  local shared, states = self.shared, {}
  local was_counting = shared.traffic:count(true)
  shared.replicas:average_weights()
  if with_optimizer then
    for index, bucket in ipairs(self.optimizer_buckets) do
      -- An optimizer that communicates answers for its own state, which may be a shard.
      local state = not shared.has_optimizer_met and bucket:state() or nil
      states[index] = { optimizer = state, deferred = self.memories[index].deferred }
    end
    shared.replicas:average_optimizer(states)
    for index, memory in ipairs(self.memories) do
      memory.deferred = states[index].deferred
    end
  end
  shared.traffic:count(was_counting)
end

---@param options ddprt.EngineOptions
---@return ddprt.Engine
return function(options)
  local self = setmetatable({
    options = options,
    contents = lay_out(options.parameters, options.bucket_mb, options.bucket_of),
    state = {},
    observers = {},
    seconds_untimed = 0,
    memories = {},
    optimizer_buckets = {},
    record = new_record(),
    marks = { run = 0, step = 0, meetings = 0 },
    has_finite_gradients = true,
    is_stopped = false,
    wants_stop = false,
  }, Engine)
  agree_on_job(self)
  self.watcher = new_watcher(options.hook, options.policy)
  local may_screen_result = screen.agree_on_results(options, self.watcher ~= nil)
  self.run = new_run(function(name, value)
    self.record.logged[name] = value
  end, function()
    self.wants_stop = true
  end, function(with_optimizer)
    average(self, with_optimizer)
  end)
  self.run.planned_steps, self.run.steps_per_epoch =
    options.planned_steps or math.huge, options.steps_per_epoch or math.huge
  local error_meter = new_error_meter(function(action)
    untimed(self, action)
  end)
  self.shared = new_shared(options, self.run, self.contents, error_meter)
  rollback.note_libraries()
  for index, contents in ipairs(self.contents) do
    journal.never_cover(contents.buffer)
    local place =
      { index = index, is_last = index == #self.contents, run = self.run, hook = options.hook, shared = self.shared }
    self.run.buckets[index], self.memories[index] = new_bucket(place, contents)
    self.optimizer_buckets[index] = new_bucket(place, contents)
  end
  self.scheduler = scheduler.new(function(index)
    if self.observers.filled then untimed(self, self.observers.filled, index) end
    local is_late = may_screen_result and not self.observers.reduced
    screen.gradients(self.contents[index].buffer, self.shared.flag, options, is_late)
    gradients.hand_to_policy(self, index)
  end, self.shared.flag, gradients.around_policy(self))
  self.report = new_report(function(record)
    if record.saves > 0 then self.watcher.is_due = true end
    options.listener(record)
  end, function()
    self.is_stopped = true
  end)
  return self
end
