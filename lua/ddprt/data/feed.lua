--- Makes each step's micro-batches, and knows how far through the data the run is.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local order = require "ddprt.data.order"
local source = require "ddprt.data.source"
local values = require "ddprt.ffi.values"

---@alias ddprt.FedBatch { inputs: ddprt.Tensor, labels: ddprt.Tensor, weight: number }

--- A resume with another batch size or rank count starts a new segment: the steps after `step`, up to the next one's.
---@class ddprt.EpochSegment
---@field step integer
---@field done integer the epochs before it, in steps of its own size
---@field steps_per_epoch integer

--- Plain values, for a checkpoint. It can be restored with another batch size or rank count.
---@class ddprt.FeedPosition
---@field epoch integer of the next samples
---@field samples integer that all ranks together have taken in it
---@field segments? ddprt.EpochSegment[] of a data set
---@field is_untested? boolean as in `ddprt.Feed`
---@field batches? integer that a function has been asked for in it
---@field has_run_out? boolean whether this rank's function has returned nothing
---@field state? table the function's own, not a copy

---@class ddprt.Feed
---@field epoch integer of the next samples
---@field steps_per_epoch integer? nil for a function
---@field is_exhausted boolean whether a function has no more epochs to give
---@field depends_on_ranks boolean whether another rank count would see other samples
---@field is_untested? boolean whether the run ended with the last epoch, and so left out its evaluation
---@field fact string a description that must be the same on all ranks
--- Every rank calls `next`. It returns nil, and moves on to the next epoch, if it finds that this one is over. Where it
--- can tell that a step ends the epoch, it moves on at once.
---@field next fun(self: ddprt.Feed, step: integer): ddprt.FedBatch[]?
---@field steps_until fun(self: ddprt.Feed, last_epoch: number): number from here; infinite if it is not known
---@field position fun(self: ddprt.Feed): ddprt.FeedPosition
---@field restore fun(self: ddprt.Feed, position: ddprt.FeedPosition, step: integer)
---@field epochs_at? fun(step: integer): number how many epochs are over after that step; nil for a function

--- A step takes the next samples of the epoch's order, split into a slice for each rank, and then into micro-batches.
---@param set ddprt.Dataset
---@param job ddprt.Job
---@return ddprt.Feed
local function of_dataset(set, job)
  local world, batch_size, accumulate = comm.world(), assert(job.batch_size), assert(job.accumulate)
  local count, taken = set.count * (set._is_own and world.size or 1), world.size * batch_size * accumulate
  order.expect_one_step(count, world.size, batch_size, accumulate)
  local slice_of, samples = order.of(set, job.seed), 0
  local feed = {
    epoch = 1,
    steps_per_epoch = math.floor(count / taken),
    is_exhausted = false,
    depends_on_ranks = set._is_own,
    fact = ("%d training samples%s"):format(count, set._is_own and ", a part on each rank" or ""),
  }
  local segments = { { step = 0, done = 0, steps_per_epoch = feed.steps_per_epoch } }

  ---@return boolean has_moved
  local function move_on_if_over()
    if samples + taken <= count then return false end
    feed.epoch, samples = feed.epoch + 1, 0
    return true
  end

  function feed.next()
    if move_on_if_over() then return nil end
    local first = set._is_own and math.floor(samples / world.size) or samples + world.rank * batch_size * accumulate
    local batches, options = {}, { epoch = feed.epoch }
    for index = 1, accumulate do
      local positions = slice_of(feed.epoch, first + (index - 1) * batch_size, batch_size)
      local inputs, labels = set:batch(positions, options)
      positions:close()
      batches[index] = { inputs = inputs, labels = labels, weight = 1 / accumulate }
    end
    samples = samples + taken
    move_on_if_over()
    return batches
  end

  function feed.steps_until(_, last_epoch)
    if last_epoch < feed.epoch then return 0 end
    return math.floor(math.max(0, count - samples) / taken) + (last_epoch - feed.epoch) * feed.steps_per_epoch
  end

  function feed.position()
    return { epoch = feed.epoch, samples = samples, segments = segments }
  end

  function feed.restore(_, position, step)
    feed.epoch, samples = position.epoch, position.samples
    -- This counts back from the epoch's end, so that every later epoch ends on a whole number.
    local done = feed.epoch * feed.steps_per_epoch - feed:steps_until(feed.epoch)
    segments = { unpack(position.segments or segments) }
    local last = segments[#segments]
    if last.steps_per_epoch ~= feed.steps_per_epoch or last.done - last.step ~= done - step then
      table.insert(segments, { step = step, done = done, steps_per_epoch = feed.steps_per_epoch })
    end
  end

  function feed.epochs_at(step)
    check.value("epochs_at: the step", step, check.number)
    local segment = segments[1]
    for _, later in ipairs(segments) do
      if later.step < step then segment = later end
    end
    return (segment.done + step - segment.step) / segment.steps_per_epoch
  end

  return feed
end

--- Only the ranks together know how many samples a step has, and whether all have run out; that takes a collective.
---@param give ddprt.BatchSource
---@param job ddprt.Job
---@return ddprt.Feed
local function of_function(give, job)
  local world, samples, asked, has_run_out, state = comm.world(), 0, 0, false, {}
  local feed = { epoch = 1, is_exhausted = false, depends_on_ranks = true, fact = "a function as the training data" }

  ---@param step integer
  ---@return ddprt.FedBatch[] batches weighted by their samples
  ---@return number[] counts of samples, and of batches with the empty ones
  local function ask(step)
    local batches, counts = {}, { 0, 0 }
    for index = asked + 1, asked + job.accumulate do
      if has_run_out then break end
      local request = { step = step, epoch = feed.epoch, index = index, batch_size = job.batch_size, state = state }
      local inputs, labels = source.ask(give, request)
      local count = inputs and inputs:shape(1) or 0
      if count > 0 then table.insert(batches, { inputs = inputs, labels = labels, weight = count }) end
      has_run_out, counts[1], counts[2] = not inputs, counts[1] + count, counts[2] + (inputs and 1 or 0)
    end
    return batches, counts
  end

  function feed.next(_, step)
    local batches, counts = ask(step)
    local sums =
      comm.overhead_allreduce(world, "the count of a step's samples", values.from_lists(counts, "f64", "cpu"), "sum")
    local step_samples, step_batches = unpack(sums:totable())
    sums:close()
    if step_batches == 0 then
      if asked == 0 and step == 1 then blame.raise_at(blame.origin(give), "the data function gave no batch") end
      feed.is_exhausted = asked == 0
      feed.epoch, samples, asked, has_run_out = feed.epoch + 1, 0, 0, false
      return nil
    end
    for _, batch in ipairs(batches) do
      batch.weight = batch.weight * world.size / step_samples
    end
    samples, asked = samples + step_samples, asked + job.accumulate
    return batches
  end

  function feed.steps_until()
    return math.huge
  end

  function feed.position()
    return { epoch = feed.epoch, samples = samples, batches = asked, has_run_out = has_run_out, state = state }
  end

  function feed.restore(_, position)
    feed.epoch, samples, asked = position.epoch, position.samples, position.batches or 0
    has_run_out, state = position.has_run_out or false, position.state or {}
  end

  return feed
end

---@param job ddprt.Job in full
---@return ddprt.Feed
return function(job)
  local train = job.data.train
  if type(train) == "function" then return of_function(train, job) end
  if not job.batch_size then blame.raise "the job needs the key 'batch_size'" end
  return of_dataset(train, job)
end
