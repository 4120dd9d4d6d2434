--- Weights the ranks' gradients before they are averaged, so that a plain mean is the mean over all their terms.
local agreement = require "ddprt.sync.agreement"
local declare = require "ddprt.declare"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local reflection = require "ddprt.script.reflection"
local storage = require "ddprt.ffi.storage"
local task = require "ddprt.ffi.task"
local training = require "ddprt.ffi.training"
local unused = require "ddprt.sync.unused"

local weighting = {}

--- Whether the ranks train apart under a hook, so that the runtime adds no collective to it.
---@param hook ddprt.Hook
---@return boolean
function weighting.trains_apart(hook)
  local made = declare.made(hook)
  return made ~= nil and made.replicas_differ
end

--- A policy may average a copy of the gradients, or leave them to the optimizer, and then it is too late to weight
--- them. So they are weighted before `on_gradients` once it has done that in this many steps in a row.
local STEPS_TO_EXPECT = 2

--- Until its first step shows otherwise, a policy is taken to do so, unless it declares that it does not or its
--- `on_gradients` can call nothing.
---@param policy ddprt.Policy
---@return integer
function weighting.first_averaging_steps(policy)
  local made, on_gradients, names = declare.made(policy), policy.on_gradients, {}
  if not on_gradients or made and made.starts_apart and made.body.on_gradients == on_gradients then return 0 end
  if not reflection.is_users(on_gradients) then return STEPS_TO_EXPECT end
  reflection.add_names(on_gradients, names)
  return (next(names) or debug.getupvalue(on_gradients, 1)) and STEPS_TO_EXPECT or 0
end

--- Whether all ranks are expected to average their gradients in this step.
---@param context ddprt.Context
---@return boolean
function weighting.expects_average(context)
  if context.only_reduces then return not weighting.trains_apart(context.hook) end
  return context.averaging_steps >= STEPS_TO_EXPECT
end

--- Comes before `on_gradients`.
---@param context ddprt.Context
---@param index integer
---@param buffer ddprt.Tensor
function weighting.before_policy(context, index, buffer)
  if not weighting.expects_average(context) then return end
  local weight = context.contributions:own_weight(context.comm)
  if weight == 1 then return end
  training.check_finite(buffer, context.flag, weight)
  context.early_weights[index] = weight
end

--- Takes a bucket's early weight back.
---@param context ddprt.Context
---@param index integer
---@param buffer ddprt.Tensor
local function unweight(context, index, buffer)
  local weight = context.early_weights[index]
  if weight and weight > 0 then buffer:div(weight) end
  context.early_weights[index] = nil
end

--- Comes after `on_gradients` of all buckets.
---@param context ddprt.Context
function weighting.after_policy(context)
  local have_joined = context.contributions.groups[context.comm._plain] ~= nil
  for index, tensors in ipairs(context.tensors) do
    if not have_joined then unweight(context, index, tensors.buffer) end
  end
  local is_indirect = context.averaging_steps >= STEPS_TO_EXPECT or context.has_indirect_average
  context.averaging_steps = have_joined and is_indirect and math.min(context.averaging_steps + 1, STEPS_TO_EXPECT) or 0
end

--- Joins, and returns what the gradients are still to be multiplied by.
---@param context ddprt.Context
---@param index integer
---@param buffer ddprt.Tensor
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
local function weight_of(context, index, buffer, communicator, is_whole)
  local weight = context.contributions:weight(index, communicator, is_whole)
  if is_whole and weight == context.early_weights[index] then
    context.early_weights[index] = nil
    return 1
  end
  unweight(context, index, buffer)
  return weight
end

--- Notes which of a bucket's parameters no rank used, or gave a gradient in `tensors`. It comes before a hook, which
--- may leave its own error where the gradient was zero.
---@param context ddprt.Context
---@param index integer
---@param tensors ddprt.BucketTensors what is about to be averaged
---@param communicator ddprt.Comm whose ranks have joined
local function note_unused(context, index, tensors, communicator)
  local names, is_first = context.contributions:unused(index), not context.is_averaged[index]
  if context.late_unused then -- the ranks agree on them after backward
    if is_first then context.unused[index] = unused.among(tensors, context.late_unused, context.only_reduces) end
    context.is_averaged[index] = true
    return
  end
  local found = is_first and unused.among(tensors, names, context.only_reduces) or nil
  if not is_first and next(names) then
    found = {}
    for name in pairs(context.unused[index] or {}) do
      found[name] = names[name]
    end
  end
  if found and not (is_first and context.only_reduces) then -- a policy may have given one a gradient on some ranks
    found = agreement.unused_on_all(communicator, tensors.names, found)
  end
  context.unused[index], context.is_averaged[index] = found and next(found) and found or nil, true
end

--- For a reduction of the gradients. Returns this rank's weight. All ranks of the communicator call it.
---@param context ddprt.Context
---@param index integer
---@param tensors ddprt.BucketTensors
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
function weighting.before_average(context, index, tensors, communicator, is_whole)
  local weight = weight_of(context, index, tensors.buffer, communicator, is_whole)
  note_unused(context, index, tensors, communicator)
  return weight
end

--- For a reduction or a collective, in `on_gradients`, of something other than the gradients.
---@param context ddprt.Context
---@param index integer
---@param communicator ddprt.Comm
---@param tensors ddprt.BucketTensors? if it is a reduction, at once, of a tensor like the gradients
function weighting.before_other(context, index, communicator, tensors)
  context.contributions:join(index, communicator)
  context.has_indirect_average = context.has_indirect_average or not context.is_averaged[index]
  if tensors then note_unused(context, index, tensors, communicator) end
end

--- Returns a task's `on_collective`, which weights the gradients for a collective that `on_gradients` makes by itself.
---@param context ddprt.Context
---@return fun(communicator: ddprt.Comm, t: ddprt.Tensor)
function weighting.observer(context)
  local by_storage = {}
  for index, tensors in ipairs(context.tensors) do
    by_storage[assert((storage.placement(tensors.buffer)))] = index
  end
  return function(communicator, t)
    if task.current.is_reducing then return end
    local index = by_storage[storage.placement(t) or false]
    if not index then return weighting.before_other(context, task.current.bucket, communicator) end
    local weight = weight_of(context, index, context.tensors[index].buffer, communicator, true)
    if weight ~= 1 then training.check_finite(context.tensors[index].buffer, context.flag, weight) end
  end
end

return weighting
