--- A model under data-parallel training, for `ddprt.train` and for those who write their own loop.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local evaluate = require "ddprt.train.evaluate"
local generator = require "ddprt.ffi.generator"
local module = require "ddprt.nn.module"
local new_engine = require "ddprt.sync.engine"
local new_recorder = require "ddprt.train.recorder"
local read_job = require("ddprt.train.job").read
local safetensors = require "ddprt.safetensors.writer"
local tape = require "ddprt.nn.tape"
local trace = require "ddprt.trace"
local value = require "ddprt.nn.value"

local trainer = {}

local MOST_SKIPS_IN_A_ROW = 50
local DIVERGED = "the run has diverged: %s. Try a lower learning rate, a warm-up, or less compression"

--- For each parameter, the `_bucket_of` of the trainer whose buckets hold it.
---@type table<ddprt.Value, table>
local owners = setmetatable({}, { __mode = "kv" })

---@class ddprt.Trainer
---@field run ddprt.Run
---@field _job ddprt.Job
---@field _engine ddprt.Engine
---@field package _recorder ddprt.Recorder
---@field package _trace ddprt.TensorWriter|false
---@field package _parameters ddprt.NamedParameter[]
---@field package _values ddprt.Value[]
---@field package _bucket_of table<ddprt.Value, integer>
local Trainer = {}
Trainer.__index = check.strict("a trainer", Trainer)

---@param job ddprt.Job
---@param step integer
---@return number
local function lr_at(job, step)
  local schedule = job.lr
  if type(schedule) == "number" then return schedule end
  local outer = blame.fallback
  blame.fallback = blame.origin(schedule) or outer
  local lr = assert(schedule)(step)
  blame.fallback = outer
  if not check.not_negative.test(lr) then
    blame.raise_at(
      blame.origin(schedule),
      "lr must return %s, but at step %d it returned %s",
      check.not_negative.expected,
      step,
      check.show(lr)
    )
  end
  return lr
end

--- Moves the parameters into their buckets, and gives every rank the weights of rank 0.
---@param self ddprt.Trainer
local function place_parameters(self)
  local by_name = {}
  for index, parameter in ipairs(self._parameters) do
    by_name[parameter.name], self._values[index] = parameter.value, parameter.value
  end
  for index, contents in ipairs(self._engine.contents) do
    for place, name in ipairs(contents.names) do
      local parameter = by_name[name]
      local first =
        value.data(parameter, generator.with_key("shared", generator.key_of(self._job.seed, "weights", name)))
      parameter._data, parameter._gradient = contents.parameters[place]:copy(first), contents.gradients[place]
      self._bucket_of[parameter], owners[parameter] = index, self._bucket_of
    end
    comm.overhead_broadcast(comm.world(), "the broadcast of the first weights", contents.weights)
  end
  collectgarbage()
end

--- Keeps the first steps' gradients as backward leaves them.
---@param self ddprt.Trainer
---@param steps integer
local function start_trace(self, steps)
  local engine = self._engine
  local file = trace.create(self._job.out .. "/trace", self._parameters, engine.contents, steps, false)
  self._trace = file
  function engine.observers.filled(index)
    file:advance(#engine.contents[index].names)
    if self.run.step < steps or index < #engine.contents then return end
    file:close()
    engine.observers.filled, self._trace = nil, false
  end
end

--- Returns a listener that raises once the run is past saving.
---@return fun(record: ddprt.StepRecord)
local function watch_for_divergence()
  local in_a_row = 0
  return function(record)
    in_a_row = record.skips > 0 and in_a_row + 1 or 0
    if in_a_row < MOST_SKIPS_IN_A_ROW then return end
    local since = ("every step from %d to %d had gradients that are inf or NaN"):format(
      record.step - in_a_row + 1,
      record.step
    )
    blame.raise_at(nil, DIVERGED, since)
  end
end

--- Everything in a step but closing its record.
---@param self ddprt.Trainer
---@param forward fun(): ddprt.Value
---@param epoch integer
---@param started number?
function trainer.update(self, forward, epoch, started)
  local engine, unfilled = self._engine, {}
  local scheduler = engine.scheduler
  for index, contents in ipairs(engine.contents) do
    unfilled[index] = #contents.names
  end
  if tape.is_in_forward() then blame.raise "a step cannot be taken inside a forward function" end
  for _, parameter in ipairs(self._parameters) do
    if owners[parameter.value] ~= self._bucket_of then
      blame.raise("a later trainer has taken over the parameter '%s', so this one cannot train it", parameter.name)
    end
  end
  engine:begin_step(epoch, lr_at(self._job, self.run.step + 1), started)
  tape.differentiate(self._values, forward, {
    on_loss = function(loss)
      self.run.loss = loss:item()
    end,
    on_complete = function(parameter)
      local index = self._bucket_of[parameter]
      unfilled[index] = unfilled[index] - 1
      if unfilled[index] == 0 then scheduler:mark_ready(index) end
    end,
    on_pause = function()
      scheduler:advance()
    end,
  })
  engine:update()
end

local STEP = { epoch = { kind = check.count } }

--- One step: `forward`, which returns the loss; backward, with the policy and hook beside it; and the optimizer.
---@param forward fun(): ddprt.Value
---@param options? { epoch: integer? }
---@return number loss this rank's
function Trainer:step(forward, options)
  check.self(self, Trainer, "step")
  check.value("step: the forward function", forward, check.callable)
  trainer.update(self, forward, check.options("step", options, STEP).epoch or math.max(self.run.epoch, 1))
  self._engine:end_step()
  return self.run.loss
end

--- Whether a policy has stopped the run. It turns true after the same step on every rank.
---@return boolean
function Trainer:is_stopped()
  check.self(self, Trainer, "is_stopped")
  return self._engine.is_stopped
end

--- Every rank calls it, and gets the result over the whole data set.
---@param test ddprt.Dataset
---@return { test_accuracy: number?, test_loss: number }
function Trainer:evaluate(test)
  check.self(self, Trainer, "evaluate")
  return evaluate.all(self._job, check.value("evaluate: the argument", test, dataset.kind))
end

--- Ends the run: the policy's `on_finish`, the evaluation, and the files in `out`.
---@return ddprt.Summary
function Trainer:finish()
  check.self(self, Trainer, "finish")
  local job = self._job
  if self._trace then self._trace:close() end
  self._engine:finish()
  for _, parameter in ipairs(self._parameters) do
    local largest = value.data(parameter.value):norm(math.huge)
    if largest ~= largest or largest == math.huge then
      blame.raise_at(nil, DIVERGED, ("'%s' holds inf or NaN"):format(parameter.name))
    end
  end
  if job.out and comm.world().rank == 0 then
    local weights = {}
    for index, parameter in ipairs(self._parameters) do
      weights[index] = { name = parameter.name, tensor = value.data(parameter.value) }
    end
    safetensors.write(job.out .. "/model.safetensors", weights, { format = "pt" })
  end
  return self._recorder:finish(job.data and job.data.test and evaluate.all(job, job.data.test) or {})
end

---@param job ddprt.Job in full
---@param facts string[] more that the ranks must agree on
---@param progress ddprt.Progress?
---@return ddprt.Trainer
function trainer.of_full_job(job, facts, progress)
  local parameters = module.parameters(job.model)
  if #parameters == 0 then blame.raise "the model has no parameters" end
  local recorder, watch = new_recorder(parameters, job.out, progress), watch_for_divergence()
  local engine = new_engine {
    parameters = parameters,
    hook = job.hook,
    policy = job.policy,
    optimizer = job.optimizer,
    bucket_mb = job.bucket_mb,
    bucket_of = job.bucket_of,
    measure_error = job.measure_error,
    planned_steps = job.planned_steps,
    steps_per_epoch = job.steps_per_epoch,
    facts = facts,
    listener = function(record)
      recorder:add(record)
      watch(record)
    end,
  }
  local fields = {
    run = engine.run,
    _job = job,
    _engine = engine,
    _recorder = recorder,
    _parameters = parameters,
    _trace = false,
    _values = {},
    _bucket_of = {},
  }
  local self = setmetatable(fields, Trainer)
  place_parameters(self)
  if job.record then start_trace(self, job.record) end
  engine:start(lr_at(job, 1))
  return self
end

--- Every rank calls it. The job needs only a model and an optimizer.
---@param job ddprt.Job
---@return ddprt.Trainer
function trainer.new(job)
  local full = read_job(job, { "model", "optimizer" })
  return trainer.of_full_job(full, {})
end

return trainer
