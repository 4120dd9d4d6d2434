--- A model under data-parallel training, for `ddprt.train` and for those who write their own loop.
local blame = require "ddprt.base.blame"
local buffers = require "ddprt.train.buffers"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local divergence = require "ddprt.train.divergence"
local evaluate = require "ddprt.train.evaluate"
local fill_buckets = require "ddprt.train.backward"
local ffi_job = require "ddprt.ffi.job"
local files = require "ddprt.ffi.files"
local generator = require "ddprt.ffi.generator"
local identity = require "ddprt.data.identity"
local loss_scale = require "ddprt.train.loss_scale"
local module = require "ddprt.nn.module"
local new_checkpoints = require "ddprt.resume"
local new_out_folder = require "ddprt.train.out_folder"
local new_recorder = require "ddprt.train.recorder"
local new_stepper = require "ddprt.train.stepper"
local optimizers = require "ddprt.declare.optimizers"
local placement = require "ddprt.train.placement"
local precision = require "ddprt.nn.precision"
local rate = require "ddprt.declare.rate"
local read_job = require("ddprt.train.job").read
local say = require "ddprt.say"
local seed = require "ddprt.train.seed"
local settings = require "ddprt.settings"
local signals = require "ddprt.resume.signals"
local tape = require "ddprt.nn.tape"
local texts = require "ddprt.ffi.comm_texts"
local trace = require "ddprt.train.trace"
local unfinished = require "ddprt.train.unfinished"

local trainer = {}

--- All that changes during a run and is not the engine's or the model's, as plain values.
---@class ddprt.TrainerState: ddprt.ScaleState
---@field skips_in_a_row integer
---@field seen number the terms that this rank has trained on since the buffers were averaged

---@class ddprt.Trainer
---@field run ddprt.Run
---@field _job ddprt.Job
---@field _stepper ddprt.Stepper
---@field package _counts ddprt.StepCounts
---@field package _recorder ddprt.Recorder
---@field package _trace ddprt.TensorWriter|false
---@field _placed ddprt.Placement
---@field _buffers ddprt.NamedParameter[]
---@field _state ddprt.TrainerState
---@field package _out ddprt.OutFolder|false if there is an `out`
---@field package _checkpoints ddprt.Checkpoints|false likewise
---@field package _flags { is_resumed: boolean, is_signalled: boolean, is_counting: boolean, is_finished: boolean }
local Trainer = {}
Trainer.__index = check.strict("a trainer", Trainer)

---@param self ddprt.Trainer
local function expect_unfinished(self)
  if self._flags.is_finished then blame.raise "this trainer has finished: to train on, make another" end
end

--- The learning rate of the step to come.
---@param self ddprt.Trainer
---@return number
local function next_lr(self)
  return rate.at(self._job.lr, self.run.step + 1, self.run)
end

--- Keeps the first steps' gradients as backward leaves them.
---@param self ddprt.Trainer
---@param steps integer
local function start_trace(self, steps)
  local engine = self._stepper.engine
  local file = trace.create(self._job.out .. "/trace", self._placed.trained, engine.tensors, steps, false)
  self._trace = file
  function engine.context.observers.filled(index)
    file:advance(#engine.tensors[index].names)
    if self.run.step < steps or index < #engine.tensors then return end
    file:close()
    engine.context.observers.filled, self._trace = nil, false
  end
end

---@param outcome ddprt.Outcome
---@param self ddprt.Trainer
---@param terms number
local function count_step(outcome, self, terms)
  local state, scaling = self._state, self._job.loss_scale --[[@as ddprt.ScaleSettings?]]
  if not outcome.skipped then state.seen = state.seen + terms end
  outcome.has_lowered_scale = scaling and loss_scale.adjust(state, scaling, outcome.is_finite == true)
end

--- Says whether the rank's time and collectives from now on count towards the next step's modelled time. Returns
--- whether they did before.
---@param self ddprt.Trainer
---@param is_counting boolean
---@return boolean
function trainer.set_counting(self, is_counting)
  return self._stepper.engine.context.timer.recording:set_counting(is_counting)
end

--- Everything in a step but closing its record. The gradient and `run.loss` are means over all micro-batches' terms.
---@param self ddprt.Trainer
---@param micro_batches ddprt.MicroBatch[] which may be none
---@param epoch integer
---@param started number?
---@param is_last boolean? whether the run is to end with it
function trainer.update(self, micro_batches, epoch, started, is_last)
  if tape.is_in_forward() then blame.raise "a step cannot be taken inside a forward function" end
  expect_unfinished(self)
  placement.expect_owned(self._placed)
  if self._out then self._out:expect_held() end
  local job, stepper, state = self._job, self._stepper, self._state
  stepper:begin_step(epoch, next_lr(self), started, is_last or self.run.step + 1 == job.steps)
  self._counts.terms =
    precision.with(job.precision, fill_buckets, stepper, self._placed, micro_batches, job.seed, state)
  stepper:update()
  if job.loss_scale then stepper.engine.logged.loss_scale = state.scale end
  stepper.engine:when_settled(count_step, self, self._counts.terms)
end

---@param self ddprt.Trainer
local function average_buffers(self)
  self._stepper.engine:settle()
  buffers.average(self._buffers, self._state.seen)
  self._state.seen = 0
end

--- Returns `action(...)`, which evaluates the model: with the ranks' mean buffers, and in the job's precision.
--- Every rank calls it.
---@generic T
---@param self ddprt.Trainer
---@param action fun(...: any): T
---@param ... any
---@return T
function trainer.evaluating(self, action, ...)
  average_buffers(self)
  return precision.with(self._job.precision, action, ...)
end

--- This rank's part of an evaluation that leaves the model as it is. Every rank calls it.
---@param self ddprt.Trainer
---@return ddprt.TestSums
function trainer.evaluate_aside(self)
  self._stepper.engine:settle()
  local job, seen = self._job, self._state.seen
  return buffers.while_averaged(
    self._buffers,
    seen,
    precision.with,
    job.precision,
    evaluate.own_part,
    job,
    job.data.test
  )
end

---@param self ddprt.Trainer
---@param test ddprt.TestSums?
function trainer.end_step(self, test)
  self._counts.signals = signals.poll() and 1 or 0
  self._stepper:end_step(self._counts, test)
end

--- Where a run can be resumed from: saves if that is due, and after a signal saves and exits. Every rank calls it.
---@param self ddprt.Trainer
function trainer.between_steps(self)
  local checkpoints = self._checkpoints
  if checkpoints then checkpoints:save_if_due() end
  generator.enter { step = self.run.step, name = "between" }
  if not self._flags.is_signalled then return end
  local path = checkpoints and checkpoints:save() or nil
  self._stepper:flush()
  if self._trace then self._trace:close() end
  signals.exit(self._recorder:sum_up(), path)
end

--- For `for step in trainer:steps() do`: counts on from where the run is, until `last` or a policy's stop. Checkpoints
--- and signals take effect between two turns.
---@param last integer? by default the job's `steps`, or else no end
---@return fun(): integer?
function Trainer:steps(last)
  last = last and check.value("steps: the last step", last, check.whole) or self._job.steps
  if not last and self._job.epochs then
    blame.raise "steps: only ddprt.train counts the job's epochs: give the last step here, or as the job's steps"
  end
  self._flags.is_counting = true
  ffi_job.catch_signals()
  return function()
    trainer.set_counting(self, false)
    if self.run.step >= (last or math.huge) or self:is_stopped() then
      generator.enter()
      return nil
    end
    trainer.between_steps(self)
    trainer.set_counting(self, true)
    return self.run.step + 1
  end
end

local STEP = { epoch = { kind = check.count } }

--- One step: `forward`, which returns the loss; backward, with the policy and hook beside it; and the optimizer.
---@param forward fun(micro_batch: integer): ddprt.Value called `accumulate` times
---@param options? { epoch: integer? }
---@return number loss this rank's
function Trainer:step(forward, options)
  check.value("step: the forward function", forward, check.callable)
  if (self._job.checkpoint_every or self._job.resume) and not self._flags.is_counting then
    blame.raise "a loop that saves or resumes must be `for step in trainer:steps() do`, which knows where it is"
  end
  local micro_batches, count = {}, self._job.accumulate
  for index = 1, count do
    micro_batches[index] = { forward = forward, weight = 1 / count }
  end
  trainer.update(self, micro_batches, check.options("step", options, STEP).epoch or math.max(self.run.epoch, 1))
  trainer.end_step(self)
  if self._checkpoints then self._checkpoints:note_step(forward) end
  trainer.set_counting(self, true) -- the loop may load data, or make collectives of its own
  return self.run.loss
end

--- Whether a policy has stopped the run. It turns true after the same step on every rank.
---@return boolean
function Trainer:is_stopped()
  return self._stepper.is_stopped
end

--- Every rank calls it, and gets the result over the whole data set.
---@param test ddprt.Dataset|function
---@return ddprt.TestResult
function Trainer:evaluate(test)
  check.value("evaluate: the argument", test, dataset.or_function)
  local was_counting = trainer.set_counting(self, false)
  identity.expect_same("test", test)
  local result = trainer.evaluating(self, evaluate.all, self._job, test)
  trainer.set_counting(self, was_counting)
  return result
end

--- A job's own hook may be left out by `--policy` or `--method`, or by a shorter length.
---@param self ddprt.Trainer
local function expect_hook_called(self)
  local run, stepper, overrides = self.run, self._stepper, settings.overrides
  local is_whole = run.step >= run.planned_steps or run.planned_steps == math.huge
  local is_left_out = overrides.policy or overrides.method and overrides.method.policy and not overrides.method.hook
  if not overrides.hook and (stepper:has_default_hook() or is_left_out or not is_whole) then
    return stepper:warn_of_idle_hook()
  end
  stepper:expect_hook_called(overrides.hook and "--hook" or "the job's hook")
end

--- Ends the run: the policy's `on_finish`, the evaluation, the files in `out`, and the job's `after`.
---@return ddprt.Summary
function Trainer:finish()
  expect_unfinished(self)
  self._flags.is_finished = true
  local job = self._job
  if self._trace then self._trace:close() end
  if self._checkpoints then self._checkpoints:save_last() end
  self._stepper:flush()
  self._stepper.engine:finish()
  self._recorder:add_traffic(self._stepper.engine:take_traffic())
  average_buffers(self)
  buffers.broadcast(self._buffers) -- the whole numbers too, since rank 0's are exported
  divergence.expect_finite(self._placed.all, self._buffers)
  if self._out then self._out:export() end
  expect_hook_called(self)
  local test = job.data and job.data.test
  local summary = self._recorder:finish(test and precision.with(job.precision, evaluate.all, job, test) or {})
  if self._out then self._out:close() end
  ffi_job.release_signals()
  if job.after then job.after(summary) end
  seed.end_run()
  return summary
end

--- Ranks that differed in these would drift apart without a word.
---@param job ddprt.Job
---@param facts string[] to add to
local function describe_settings(job, facts)
  local is_sharded = optimizers.option(job.optimizer, "sharded")
  facts[#facts + 1] = job.clip_norm and ("a clip_norm of %.17g"):format(job.clip_norm) or "no clip_norm"
  facts[#facts + 1] = job.checkpoint_every and ("a checkpoint every %d steps"):format(job.checkpoint_every)
    or "no checkpoint_every"
  facts[#facts + 1] = job.reset_state and "reset_state" or job.resume and "resume" or "no resume"
  facts[#facts + 1] = is_sharded and "a sharded optimizer" or "an optimizer that is not sharded"
end

--- A trainer at its first step or at its checkpoint, for `trainer.start`.
---@param job ddprt.Job in full
---@param facts string[] more that the ranks must agree on
---@param progress ddprt.Progress?
---@param feed ddprt.Feed?
---@return ddprt.Trainer
function trainer.of_full_job(job, facts, progress, feed)
  local out = texts.broadcast(comm.world(), "the name of the run's folder", job.out or "") -- it may hold a time
  job.out = out ~= "" and out or nil
  local placed, model_buffers = placement.plan(job, facts), module.buffers(job.model)
  buffers.describe(model_buffers, facts)
  describe_settings(job, facts)
  local scaling = job.loss_scale --[[@as ddprt.ScaleSettings?]]
  local state = { skips_in_a_row = 0, scale = scaling and scaling.initial or 1, good_steps = 0, seen = 0 }
  local recorder = new_recorder(placed.all, job.out, progress)
  local flags = { is_resumed = false, is_signalled = false, is_counting = false, is_finished = false }
  local stepper = new_stepper {
    parameters = placed.trained,
    hook = job.hook,
    policy = job.policy,
    optimizer = job.optimizer,
    clip_norm = job.clip_norm,
    bucket_mb = job.bucket_mb,
    bucket_of = job.bucket_of,
    measure_error = job.measure_error,
    facts = facts,
    checks_replicas = true,
    settles_late = true,
    listener = function(record)
      recorder:add(record)
      flags.is_signalled = flags.is_signalled or record.signals > 0
      divergence.watch(state, record, scaling)
    end,
  }
  local engine = stepper.engine
  engine.run.steps_per_epoch = job.steps_per_epoch or math.huge
  engine.context.peak_lr = job.peak_lr
  local fields = {
    run = engine.run,
    _job = job,
    _stepper = stepper,
    _counts = {},
    _recorder = recorder,
    _placed = placed,
    _buffers = model_buffers,
    _trace = false,
    _state = state,
    _flags = flags,
    _out = false,
    _checkpoints = false,
  }
  local self = setmetatable(fields, Trainer)
  placement.carry_out(placed, engine.tensors, job.seed)
  buffers.broadcast(model_buffers)
  buffers.journal(model_buffers)
  if job.out then
    local parts = { job = job, engine = engine, stepper = stepper, recorder = recorder, scaling = state, feed = feed }
    self._out = new_out_folder(job)
    self._checkpoints = new_checkpoints(parts, self._out)
  end
  local totals = self._checkpoints and self._checkpoints:resume() or nil
  flags.is_resumed = totals ~= nil
  recorder:start(totals)
  recorder:record_collectives(engine.context.timer.recording, "mpi")
  return self
end

---@param self ddprt.Trainer
---@param planned_steps number
---@return ddprt.Trainer self
function trainer.start(self, planned_steps)
  local job, run, is_resumed = self._job, self.run, self._flags.is_resumed
  if is_resumed and run.planned_steps ~= planned_steps and type(job.lr) ~= "number" then
    say(
      "warning: the run was planned for %s steps, and is for %s: a schedule over its length moves",
      run.planned_steps,
      planned_steps
    )
  end
  run.planned_steps = planned_steps
  if job.record and not is_resumed then start_trace(self, job.record) end
  if job.record and is_resumed and (run.step < job.record or not files.exists(job.out .. "/trace")) then
    say "warning: a resumed run does not go on with its trace, or begin one"
  end
  self._stepper:start((job.reset_state or not is_resumed) and next_lr(self) or nil)
  return self
end

--- Every rank calls it. The job needs only a model and an optimizer.
---@param job ddprt.Job
---@return ddprt.Trainer
function trainer.new(job)
  local full = read_job(job, { "model", "optimizer" })
  if full.evaluate_every then
    blame.raise "evaluate_every is for ddprt.train: in your own loop, call trainer:evaluate"
  end
  return unfinished.watch(trainer.start(trainer.of_full_job(full, {}), full.steps or math.huge))
end

return trainer
