--- The verbs of a host's training loop. Each takes the job, a text and numbers, and returns what the host must know.
local blame = require "ddprt.base.blame"
local borrowed = require "ddprt.ffi.borrowed"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local device = require "ddprt.ffi.device"
local journal = require "ddprt.ffi.journal"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local rate = require "ddprt.declare.rate"

local steps = {}

local NONE = {}
local FINISH = "finish(), which every rank must call after the same number of steps"
local NO_GRADIENT = "step %d has a second backward that reduces, but what the hook left in .grad is no "
  .. "gradient to add to: put each backward but the step's last under no_sync()"

--- A method turns clipping off when its hook's result is no gradient.
---@param job ddprt.HostJob
---@return boolean?
local function leaves_no_gradient(job)
  local made = declare.made(job.engine.context.hook)
  return made and made.returns_update or job.traits.refuses_clipping and not job.stepper:has_default_hook()
end

--- The names of each bucket's parameters.
---@param job ddprt.HostJob
---@return string[][]
function steps.layout(job)
  local names = {}
  for index, tensors in ipairs(job.memory.tensors) do
    names[index] = tensors.names
  end
  return names
end

--- Says where a bucket's gradients are.
---@param job ddprt.HostJob
---@param index integer from 0
---@param address number
function steps.place(job, _, index, address)
  borrowed.move(job.memory.tensors[index + 1].buffer, address)
end

--- Gives every rank rank 0's bytes.
---@param job ddprt.HostJob
---@param purpose string
---@param address number
---@param nbytes integer
---@param is_on_host 0|1
function steps.broadcast(job, purpose, address, nbytes, is_on_host)
  local bytes = borrowed.bytes(address, nbytes, is_on_host == 1 and "cpu" or job.options.device)
  comm.overhead_broadcast(job.engine.run.comm, purpose, bytes):close()
end

--- For a host that answers for its weights. Under DDP's `join` they differ for a while.
---@param job ddprt.HostJob
function steps.leave_weights_unchecked(job)
  job.engine.context.replicas.are_equal = false
end

--- The rate of the step to come.
---@param job ddprt.HostJob
---@param lr number the host's
---@return number
local function next_lr(job, lr)
  return rate.at(job.schedule or lr, job.engine.run.step + 1, job.engine.run)
end

--- Runs the policy's `on_start`.
---@param job ddprt.HostJob
---@param lr number
---@return table
function steps.start(job, _, lr)
  job.stepper:start(next_lr(job, lr))
  job.engine:leave()
  job.started_on = job.memory:digest_fetched()
  return { written = job.memory:hand_back_weights() }
end

--- A script may load weights between `start` and its first step, and the policy's anchors must then be those.
---@param job ddprt.HostJob
---@param lr number
local function start_again_if_loaded(job, lr)
  if job.started_on ~= job.memory:digest_fetched() then
    job.engine.context.state = {}
    for _, bucket in ipairs(job.engine.run.buckets) do
      bucket:reset()
    end
    job.stepper:start(lr)
  end
  job.started_on = nil
end

--- Comes before the first gradient of a backward is written.
---@param job ddprt.HostJob
---@param lr number
---@param is_new_step 0|1
---@param threads integer
function steps.begin(job, _, lr, is_new_step, threads)
  local engine, run = job.engine, job.engine.run
  device.set_threads(threads)
  if is_new_step == 1 then lr = next_lr(job, lr) end
  if job.started_on then start_again_if_loaded(job, lr) end
  if is_new_step == 1 then
    job.rows:expect_started()
    job.rows.recorder:record_collectives(engine.context.timer.recording, "gloo")
    job.world_collectives = engine.context:world_collectives()
    job.stepper:begin_step(math.floor(run.step / run.steps_per_epoch) + 1, lr, nil, run.step + 1 == run.planned_steps)
  elseif leaves_no_gradient(job) then
    blame.raise_at(nil, NO_GRADIENT, run.step)
  else
    engine:repeat_backward()
  end
  engine:set_unused(NONE)
  job.memory:hand_back_gradients()
end

--- Says that some more buckets are filled, perhaps none, and runs the hooks as far as they go without waiting. Returns
--- "" if they wait for a collective, so that the host calls again soon.
---@param job ddprt.HostJob
---@param first integer from 0
---@param stop integer
---@param loss_scale number
---@return string?
function steps.advance(job, _, first, stop, loss_scale)
  for index = first + 1, stop do
    job.engine:bucket_ready(index, 1 / loss_scale)
  end
  -- NCCL matches calls by their order. A suspended hook's would fall among the program's as the timing had it.
  job.engine:advance(job.options.shares_nccl)
  return job.engine.run.comm._rank_state.drain and "" or nil
end

--- Whether the buffers are needed after backward for more than `.grad`.
---@param job ddprt.HostJob
---@return boolean
local function acts_after_update(job)
  if job.optimizer and (job.traits.refuses_clipping or not job.spares_gradients) then return true end
  return job.policy.on_weights ~= nil or job.policy.on_step ~= nil
end

--- Ends a backward. The buckets then hold the result under the loss scale, or inf if their update is skipped.
---@param job ddprt.HostJob
---@param unused string in JSON, the names of the parameters that got no gradient on this rank; or ""
---@param first integer the first bucket that `advance` has not had
---@param loss_scale number
---@param loss number
---@return table? nil if there is nothing to tell
function steps.reduce(job, unused, first, loss_scale, loss)
  local engine, names, news = job.engine, {}, {}
  for _, name in ipairs(unused == "" and NONE or json.decode(unused)) do
    names[name] = true
  end
  engine:set_unused(names)
  engine.run.loss, job.loss_scale = loss, loss_scale
  for index = first + 1, #engine.tensors do
    engine:bucket_ready(index, 1 / loss_scale)
  end
  local is_updated = {}
  job.updated = engine:finish_reductions()
  for _, index in ipairs(job.updated) do
    is_updated[index] = true
  end
  for index, tensors in ipairs(engine.tensors) do
    if not is_updated[index] then
      tensors.buffer:fill(math.huge)
      news.skipped = news.skipped or {}
      table.insert(news.skipped, index)
    elseif loss_scale ~= 1 then
      tensors.buffer:mul(loss_scale)
    end
    for name in pairs(is_updated[index] and engine.context.unused[index] or NONE) do
      news.unused = news.unused or {}
      table.insert(news.unused, name)
    end
  end
  news.is_optimizer_due = engine.is_optimizer_due
  news.overflowed = not engine.outcome.is_finite or nil
  -- A policy may use the buffer as scratch after the update, and a buffer whose address is known cannot move.
  news.needs_copy = job.memory:hand_back_gradients() or acts_after_update(job) or nil
  return next(news) and news or nil
end

--- Runs the Lua optimizer, between `reduce` and `update`.
---@param job ddprt.HostJob
---@param missing string in JSON, the names of the parameters that have no gradient by now; or ""
---@param lr number the host's, which it may have set since backward
---@return table
function steps.optimize(job, missing, lr)
  local engine, context, is_missing = job.engine, job.engine.context, {}
  for _, name in ipairs(missing == "" and NONE or json.decode(missing)) do
    is_missing[name] = true
  end
  if not job.schedule then engine.run.lr = lr end
  -- An optimizer that communicates learns from this which parameters no rank has used.
  context.contributions.own = { count = 1, unused = is_missing, wider = {} }
  local versions = {}
  for _, index in ipairs(job.updated) do
    local tensors = engine.tensors[index]
    job.memory.weights.fetch(index)
    -- Such a method gets the hook's result, and not the copy that the script's scaler has unscaled.
    if job.traits.refuses_clipping and job.loss_scale ~= 1 then tensors.buffer:div(job.loss_scale) end
    for position, name in ipairs(tensors.names) do
      if is_missing[name] then
        context.unused[index] = context.unused[index] or {}
        context.unused[index][name] = true
        tensors.gradients[position]:fill(0)
      end
    end
    versions[index] = journal.version(tensors.buffer)
  end
  job.stepper.optimizer:update(job.updated)
  for index, version in pairs(versions) do
    job.spares_gradients = job.spares_gradients ~= false and version == journal.version(engine.tensors[index].buffer)
  end
  job.memory:hand_back_gradients()
  return { written = job.memory:hand_back_weights(), lr = ("%.17g"):format(engine.run.lr) }
end

--- Ends a step, after the host's optimizer.
---@param job ddprt.HostJob
---@param loss number
---@return table?
function steps.update(job, _, loss)
  local engine, stepper = job.engine, job.stepper
  engine.run.loss = loss
  engine:after_update()
  if job.loss_scale ~= 1 then engine.logged.loss_scale = job.loss_scale end
  local news = { communicated = engine.context:world_collectives() > job.world_collectives or nil }
  job.rows:add(engine:take_metrics(), loss, engine.run.skipped, news.communicated == true)
  -- The exchange costs two round trips, so a job with nothing to tell the other ranks makes none.
  if stepper.watcher or job.traits.has_policy then
    stepper:share({} --[[@as any]], {})
  end
  engine:leave()
  local written = job.memory:hand_back_weights()
  news.written, news.stopped = written[1] and written, stepper.is_stopped or nil
  news.is_optimizer_due = engine.is_optimizer_due
  return next(news) and news or nil
end

--- Ends the run, with the same weights on every rank.
---@param job ddprt.HostJob
---@return table
function steps.finish(job)
  comm.on_any_rank(job.engine.run.comm, FINISH, false)
  job.stepper:flush()
  job.engine:finish()
  job.rows:flush()
  return { written = job.memory:hand_back_weights() }
end

--- Lets every rank know that the others have ended well, before any of them closes its connections.
---@param job ddprt.HostJob
function steps.part(job)
  comm.on_any_rank(job.engine.run.comm, "the end of the run", false)
end

return steps
