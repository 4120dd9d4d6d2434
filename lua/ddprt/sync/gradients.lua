--- From a bucket that backward has filled to the gradients that the optimizer gets, or to a step that is skipped.
local builtin = require "ddprt.builtin"
local clip = require "ddprt.sync.clip"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local communicator = require "ddprt.ffi.communicator"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local rollback = require "ddprt.sync.rollback"
local scheduler = require "ddprt.sync.scheduler"
local screen = require "ddprt.sync.screen"
local unused = require "ddprt.sync.unused"
local weighting = require "ddprt.sync.weighting"

local gradients = {}

--- How many collectives of all ranks have carried the step's flag, give or take a constant.
---@param shared ddprt.Shared
---@return integer
local function flagged_collectives(shared)
  return select(3, job.traffic()) - shared.background.unflagged_meetings
end

--- Runs the policy's `on_gradients` on a bucket.
---@param engine ddprt.Engine
---@param index integer
function gradients.hand_to_policy(engine, index)
  local shared, policy = engine.shared, engine.options.policy
  local on_gradients, before = policy.on_gradients or builtin.only_reduce, flagged_collectives(shared)
  if not shared.only_reduces then
    weighting.before_policy(shared, index, engine.contents[index].buffer)
    rollback.keep_policy(engine.memories[index])
    rollback.keep(engine.state)
    rollback.keep(on_gradients)
    rollback.keep(builtin.recipes[policy] and policy)
  end
  local outer = scheduler.enter("policy's on_gradients", on_gradients) -- the scheduler sees to its errors
  on_gradients(engine.run.buckets[index], engine.state)
  scheduler.leave(outer)
  local version = shared.reduced_versions[index]
  if version and version ~= journal.version(engine.contents[index].buffer) then shared.replicas.is_excused = true end
  if shared.has_waited and shared.async_comm then weighting.before_other(shared, index, shared.async_comm) end
  shared.has_carried_flag = shared.has_sent_flag or flagged_collectives(shared) > before
  if shared.has_carried_flag and not shared.is_averaged[index] then
    weighting.before_other(shared, index, comm.world()) -- as after a barrier, which has no tensor
  end
end

--- Returns what the scheduler calls round its coroutine, so that what hooks do is told from what backward does.
---@param engine ddprt.Engine
---@return fun(is_running: boolean)
function gradients.around_policy(engine)
  local shared, was_counting = engine.shared, false
  local observe = weighting.observer(shared, engine.contents)
  local function note_wait()
    shared.has_waited = shared.has_waited or not shared.is_reducing
  end
  return function(is_running)
    collective.on_late_wait = is_running and note_wait or nil
    shared.stage, communicator.observer = is_running and "gradients", is_running and observe or nil
    if is_running then
      rollback.record(shared.is_recording)
    else
      shared.is_recording = rollback.record(false) -- a hook that declines it may be the one that waits
    end
    was_counting = shared.traffic:count(is_running or was_counting)
  end
end

---@param reducing ddprt.Reducing
---@return boolean
function gradients.are_reduced_by(reducing)
  return reducing.is_of_gradients
end

--- Whether every gradient is finite, on all the ranks that this one has reduced any with.
---@param engine ddprt.Engine
---@return boolean
local function are_finite(engine)
  local shared = engine.shared
  for _, contents in ipairs(engine.contents) do
    screen.result(contents.buffer, shared.flag)
  end
  -- Collectives carry the flag, but the last bucket may have had none of all those ranks.
  for _, group in ipairs(shared.contributions.groups) do
    if group.size > 1 and not shared.has_carried_flag then
      comm.overhead_allreduce(group, "the non-finite check", shared.flag, "max")
    end
  end
  return shared.flag:item() == 0 -- this also waits for the collectives that hooks left in flight
end

--- Where a rank skips alone its policy must keep in step with the others', so only the model's buffers go back.
---@param engine ddprt.Engine
local function undo(engine)
  local shared, step = engine.shared, engine.run.step
  journal.undo_always_covered()
  if #shared.contributions.groups == 0 and comm.world().size > 1 then return end
  shared.background:complete(function(reducing)
    return reducing.recorded_in == step
  end)
  rollback.undo()
end

--- Comes after `on_gradients` of all buckets. Returns the numbers of those that the optimizer gets, with what was
--- deferred added and clipped, and whether all gradients were finite.
---@param engine ddprt.Engine
---@return integer[]
---@return boolean
function gradients.conclude(engine)
  local shared, indexes, buffers = engine.shared, {}, {}
  shared.background:complete(gradients.are_reduced_by)
  if not shared.only_reduces then weighting.after_policy(shared, engine.contents) end
  local is_finite = are_finite(engine)
  if not (is_finite or next(shared.keeps_update)) then undo(engine) end
  rollback.finish()
  for index, contents in ipairs(engine.contents) do
    if is_finite or shared.keeps_update[index] then
      indexes[#indexes + 1], buffers[#buffers + 1] = index, contents.buffer
      if not shared.is_averaged[index] then
        shared.unused[index] = unused.among(contents, shared.contributions:unused(index))
      end
      unused.settle_gradients(contents, engine.memories[index], shared.unused[index])
    end
  end
  if engine.options.clip_norm and #buffers > 0 then
    engine.record.logged.gradient_norm = clip(buffers, engine.options.clip_norm)
  end
  return indexes, is_finite
end

return gradients
