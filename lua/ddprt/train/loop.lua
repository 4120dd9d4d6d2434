--- `ddprt.train`: the whole training loop.
local blame = require "ddprt.base.blame"
local catch_signals = require("ddprt.ffi.job").catch_signals
local check = require "ddprt.base.check"
local evaluate = require "ddprt.train.evaluate"
local jobs = require "ddprt.train.job"
local new_feed = require "ddprt.data.feed"
local new_progress = require "ddprt.train.progress"
local seconds = require("ddprt.ffi.job").seconds
local trainers = require "ddprt.train.trainer"

local EXHAUSTED = "ddprt: warning: the run ends at step %d, because the data function gave no batch in epoch %d\n"

--- How many steps a job has in all; infinite if that is not known.
---@param job ddprt.Job
---@param feed ddprt.Feed
---@param done integer the steps that have brought the feed to where it is
---@return number
local function length_of(job, feed, done)
  return math.min(job.steps or math.huge, done + feed:steps_until(job.epochs or math.huge))
end

---@param job ddprt.Job
---@param given ddprt.Job as it was before the command line changed it
---@param feed ddprt.Feed
---@return ddprt.Trainer
local function new_trainer(job, given, feed)
  local steps, test, is_counted = length_of(job, feed, 0), job.data.test, feed.steps_per_epoch ~= nil
  job.steps_per_epoch, job.record = feed.steps_per_epoch, job.record and math.min(job.record, steps)
  local progress = new_progress(steps, not is_counted, job.evaluate_every)
  local trainer = trainers.of_full_job(job, {
    is_counted and ("%d steps"):format(steps) or ("steps = %s and epochs = %s"):format(job.steps, job.epochs),
    ("the seed %d"):format(job.seed),
    ("a batch size of %s"):format(is_counted and job.batch_size or "the function's choice"),
    ("%d micro-batches a step"):format(job.accumulate),
    feed.fact,
    job.evaluate_every and ("an evaluation every %d steps"):format(job.evaluate_every) or "no evaluate_every",
    check.callable.test(test) and "a function as the test data" or ("%d test samples"):format(test and test.count or 0),
  }, progress, feed)
  local run = trainer.run
  progress.steps = length_of(job, feed, run.step)
  -- A run that the command line cuts short may be resumed, so policies plan for the job's own length.
  local own_steps = length_of(given, feed, run.step)
  local planned = own_steps < math.huge and own_steps >= progress.steps and given or job
  local planned_steps = length_of(planned, feed, run.step)
  local planned_epochs = is_counted and planned_steps < (planned.steps or math.huge) and planned.epochs or math.huge
  -- The same epochs in another number of steps move no schedule, so `start` has nothing to warn of.
  if planned_epochs < math.huge and planned_epochs == run.planned_epochs then run.planned_steps = planned_steps end
  run.planned_epochs, run.epochs_at = planned_epochs, feed.epochs_at or run.epochs_at
  return trainers.start(trainer, planned_steps)
end

--- Returns a function that takes a step on the micro-batches that it is given, and closes them.
---@param trainer ddprt.Trainer
---@param job ddprt.Job
---@param site string?
---@return fun(batches: ddprt.FedBatch[], epoch: integer, started: number, is_last: boolean)
local function stepper(trainer, job, site)
  local current, has_checked_labels = {}, false
  local function forward(index)
    blame.fallback = site
    local output = job.model(current[index].inputs)
    if not has_checked_labels then evaluate.expect_classes(job, output) end
    blame.fallback, has_checked_labels = blame.origin(job.loss) or site, true
    return job.loss(output, current[index].labels)
  end
  return function(batches, epoch, started, is_last)
    local micro_batches = {}
    for index, batch in ipairs(batches) do
      micro_batches[index] = { forward = forward, weight = batch.weight }
    end
    current = batches
    trainers.update(trainer, micro_batches, epoch, started, is_last)
    for _, batch in ipairs(batches) do
      batch.inputs:close()
      batch.labels:close()
    end
  end
end

--- Runs a job. Every rank calls it.
---@param given ddprt.Job
---@return ddprt.Summary
return function(given)
  local job, site = jobs.read(given, { "model", "optimizer", "data" })
  local feed = jobs.at_key(site, "batch_size", new_feed, job) --[[@as ddprt.Feed]]
  if not (job.steps or job.epochs) then blame.raise "the job needs a length: the key 'epochs' or 'steps'" end
  if job.evaluate_every and not job.data.test then blame.raise "evaluate_every needs test data, as data.test" end
  local trainer = new_trainer(job, given, feed)
  local run, take_step = trainer.run, stepper(trainer, job, site)

  local function has_more()
    return run.step < (job.steps or math.huge) and feed.epoch <= (job.epochs or math.huge) and not feed.is_exhausted
  end
  local test -- this rank's part of an evaluation, until a step's record takes it
  catch_signals()
  while has_more() and not trainer:is_stopped() do
    if not test then trainers.between_steps(trainer) end
    if feed.is_untested and job.data.test then
      -- An unbroken run evaluated here, which may have drawn random numbers or changed the model's fields.
      trainers.evaluate_aside(trainer)
    end
    feed.is_untested = nil
    local started, epoch = seconds(), feed.epoch
    trainers.set_counting(trainer, true)
    local batches = feed:next(run.step + 1)
    trainers.set_counting(trainer, false)
    if batches then take_step(batches, epoch, started, feed.epoch > (job.epochs or math.huge)) end
    local is_due = batches and job.evaluate_every and run.step % job.evaluate_every == 0
    if job.data.test and feed.epoch > epoch then
      -- At the very end too, the buffers become their mean, as they would if the run were longer.
      feed.is_untested = not (has_more() or is_due) or nil
      local part = feed.is_untested and function() end or evaluate.own_part
      test = trainers.evaluating(trainer, part, job, job.data.test)
    elseif is_due then
      test = trainers.evaluate_aside(trainer)
    end
    if batches then
      trainers.end_step(trainer, test)
      test = nil
    end
  end
  if feed.is_exhausted and run.comm.rank == 0 then io.stderr:write(EXHAUSTED:format(run.step, feed.epoch - 1)) end
  return trainer:finish()
end
