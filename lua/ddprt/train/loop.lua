--- `ddprt.train`: the whole training loop.
local blame = require "ddprt.ffi.blame"
local evaluate = require "ddprt.train.evaluate"
local jobs = require "ddprt.train.job"
local new_progress = require "ddprt.train.progress"
local new_sampler = require "ddprt.data.sampler"
local seconds = require("ddprt.ffi.job").seconds
local trainers = require "ddprt.train.trainer"

--- Runs a job. Every rank calls it.
---@param given ddprt.Job
---@return ddprt.Summary
return function(given)
  local job, site = jobs.read(given, { "model", "optimizer", "data", "batch_size" })
  if not (job.steps or job.epochs) then blame.raise "the job needs a length: the key 'epochs' or 'steps'" end
  local train, test = job.data.train, job.data.test
  local sampler = jobs.at_key(site, "batch_size", new_sampler, train.count, job.batch_size, { seed = job.seed })
  local steps = math.min(job.steps or math.huge, (job.epochs or math.huge) * sampler.steps_per_epoch)
  -- A run that the command line cuts short may be resumed, so policies plan for the job's own length.
  local own_steps = math.min(given.steps or math.huge, (given.epochs or math.huge) * sampler.steps_per_epoch)
  job.planned_steps, job.steps_per_epoch =
    own_steps < math.huge and math.max(steps, own_steps) or steps, sampler.steps_per_epoch
  job.record = job.record and math.min(job.record, steps)
  local trainer = trainers.of_full_job(job, {
    ("%d steps"):format(steps),
    ("the seed %d"):format(job.seed),
    ("a batch size of %d"):format(job.batch_size),
    ("%d training samples"):format(train.count),
    ("%d test samples"):format(test and test.count or 0),
  }, new_progress(steps))

  local inputs, labels
  local function forward()
    blame.fallback = site
    local output = job.model(inputs)
    blame.fallback = blame.origin(job.loss) or site
    return job.loss(output, labels)
  end
  for step = 1, steps do
    local started = seconds()
    local positions, epoch = sampler:positions(step)
    inputs, labels = train:batch(positions)
    trainers.update(trainer, forward, epoch, started)
    inputs:close()
    labels:close()
    local ends_epoch = step % sampler.steps_per_epoch == 0 and step < steps
    trainer._engine:end_step(test and ends_epoch and evaluate.own_part(job, test) or nil)
    if trainer:is_stopped() then break end
  end
  return trainer:finish()
end
