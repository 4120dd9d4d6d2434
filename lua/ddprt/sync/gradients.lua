--- From a bucket that backward has filled to the gradients that the optimizer gets, or to a step that is skipped.
local callback = require "ddprt.sync.callback"
local comm = require "ddprt.ffi.comm"
local journal = require "ddprt.ffi.journal"
local next = require("ddprt.base.next").interpreted
local reduce = require "ddprt.sync.reduce"
local task = require "ddprt.ffi.task"
local training = require "ddprt.ffi.training"
local unused = require "ddprt.sync.unused"
local weighting = require "ddprt.sync.weighting"

local gradients = {}

---@param context ddprt.Context
---@param index integer
local function call_policy(context, index)
  local policy, rollback, buffer = context.policy, context.rollback, context.tensors[index].buffer
  weighting.before_policy(context, index, buffer)
  rollback:keep_policy(context.nodes[index], context.state, policy)
  local outer, outer_site = callback.enter("policy's on_gradients", policy.on_gradients)
  policy.on_gradients(context.run.buckets[index], context.state)
  callback.leave(outer, outer_site)
  local version = context.reduced_versions[index]
  if version and version ~= journal.version(buffer) then context.replicas.may_differ = true end
  if task.current.has_waited and context.async_comm then weighting.before_other(context, index, context.async_comm) end
end

--- Multiplies a bucket's gradients by `scale` and checks them for inf and NaN, in one pass. Then calls the policy's
--- `on_gradients`, or by default the hook. Every hook's gradients come this way.
---@param context ddprt.Context
---@param index integer
---@param scale number
function gradients.hand_to_policy(context, index, scale)
  local buffer, hooks = context.tensors[index].buffer, task.current
  if context.observers.filled then
    if scale ~= 1 then buffer:mul(scale) end
    scale = 1
    context.timer:exclude(context.observers.filled, index)
  end
  training.defer_check_finite(buffer, context.flag, scale)
  local before = hooks.world_collectives
  if context.only_reduces then
    local call = { hook = context.hook, comm = context.comm, channel = "gradients", is_of_gradients = true }
    reduce(context.run.buckets[index], nil, call)
  else
    call_policy(context, index)
  end
  training.finish_deferred_check()
  context.has_carried_flag = context.has_sent_flag or hooks.world_collectives > before
  if context.has_carried_flag and not context.is_averaged[index] then
    weighting.before_other(context, index, context.comm) -- for a barrier, which has no tensor to observe
  end
end

--- Leaves the flag up unless every gradient is finite, on all the ranks that this one has reduced any with.
---@param context ddprt.Context
local function complete_flag(context)
  for _, tensors in ipairs(context.tensors) do
    training.check_finite(tensors.buffer, context.flag) -- a hook's sum of finite values can overflow
  end
  -- Collectives carry the flag, but the last bucket may have had none of all those ranks.
  for _, group in ipairs(context.contributions.groups) do
    if group.size > 1 and not context.has_carried_flag then
      comm.overhead_allreduce(group, "the non-finite check", context.flag, "max")
    end
  end
end

--- A rank that skips alone must keep its policy in step with the others', so there only the model's buffers go back.
---@param context ddprt.Context
---@return boolean
local function undoes_hooks(context)
  return #context.contributions.groups > 0 or context.comm.size == 1
end

--- Reads the flag, and undoes the step if it is up.
---@param context ddprt.Context
---@return ddprt.Outcome
local function decide_now(context)
  local is_finite = context.flag:item() == 0 -- this also waits for the collectives that hooks left pending
  if context.late_unused then unused.agree_late(context) end
  if not (is_finite or next(context.keeps_update)) then
    journal.undo(context.rollback.journal, "always")
    if undoes_hooks(context) then
      context.background:complete_recorded()
      context.rollback:undo()
    end
  end
  context.rollback:finish()
  return { is_finite = is_finite }
end

--- Leaves the decision to the device, if that comes to the same. It does not where a skipped step would update some of
--- the buckets, or make other collectives than a sound one.
---@param context ddprt.Context
---@return ddprt.Outcome?
local function decide_later(context)
  local kept = 0
  for index = 1, #context.tensors do
    kept = kept + (context.keeps_update[index] and 1 or 0)
  end
  if kept == #context.tensors then return context.guard:begin(false, true) end
  if kept > 0 or undoes_hooks(context) and context.background:has_recorded() then return nil end
  if context.optimizer_communicates and not context.contributions:has_all(context.comm) then return nil end
  return context.guard:begin(undoes_hooks(context), false)
end

--- Comes after `hand_to_policy` of all buckets. Returns the indexes of those that the optimizer gets, with what was
--- deferred added.
---@param context ddprt.Context
---@param is_guarded boolean? whether the optimizer may run in a step that is skipped
---@return integer[]
---@return ddprt.Outcome
function gradients.finish(context, is_guarded)
  local indexes = {}
  context.background:complete_gradients()
  if not context.only_reduces then weighting.after_policy(context) end
  complete_flag(context)
  local outcome = is_guarded and context.guard and decide_later(context) or decide_now(context)
  for index, tensors in ipairs(context.tensors) do
    if outcome.is_finite ~= false or context.keeps_update[index] then
      indexes[#indexes + 1] = index
      if not (context.is_averaged[index] or context.late_unused) then
        context.unused[index] = unused.among(tensors, context.contributions:unused(index))
      end
      unused.add_deferred(tensors, context.nodes[index], context.unused[index])
    end
  end
  if outcome.is_finite ~= nil then outcome.skipped = #indexes < #context.tensors end
  return indexes, outcome
end

return gradients
