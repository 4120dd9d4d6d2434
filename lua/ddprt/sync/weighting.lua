--- Weights the ranks' gradients before they are averaged, so that a plain mean is the mean over all their terms.
local builtin = require "ddprt.builtin"
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local newest = require("ddprt.watch.loads").newest
local reflection = require "ddprt.script.reflection"
local storage = require "ddprt.ffi.storage"
local training = require "ddprt.ffi.training"
local unused = require "ddprt.sync.unused"

local weighting = {}

--- Whether the ranks train apart under a hook, so that the runtime adds no collective to it.
---@param hook ddprt.Hook
---@return boolean
function weighting.trains_apart(hook)
  local recipe = builtin.recipes[newest[hook] or hook]
  return recipe ~= nil and recipe.replicas_differ
end

---@param gradients ddprt.Tensor
---@param weight number
---@param flag ddprt.Tensor
function weighting.scale(gradients, weight, flag)
  gradients:mul(weight)
  if weight > 1 then training.screen(gradients, flag) end
end

--- A user's policy may average a copy of the gradients, or leave them to the optimizer, and then it is too late to
--- weight them. So that is done beforehand for as long as it makes a collective of all ranks in every step. Returns
--- the number of such steps to start from, where 2 means that the next is expected to be one.
---@param policy ddprt.Policy
---@return integer
function weighting.first_streak(policy)
  local names = {}
  if policy.on_gradients and not reflection.is_built_in(policy.on_gradients) then
    reflection.add_names(policy.on_gradients, names)
    return (next(names) or debug.getupvalue(policy.on_gradients, 1)) and 2 or 0 -- an empty function trains apart
  end
  return 0
end

--- Comes before `on_gradients`.
---@param shared ddprt.Shared
---@param index integer
---@param buffer ddprt.Tensor
function weighting.before_policy(shared, index, buffer)
  if shared.streak < 2 or shared.only_reduces then return end
  local weight = shared.contributions:own_weight(comm.world())
  if weight == 1 then return end
  weighting.scale(buffer, weight, shared.flag)
  shared.early_weights[index] = weight
end

--- Takes a bucket's early weight back.
---@param shared ddprt.Shared
---@param index integer
---@param buffer ddprt.Tensor
local function unweight(shared, index, buffer)
  local weight = shared.early_weights[index]
  if weight and weight > 0 then buffer:div(weight) end
  shared.early_weights[index] = nil
end

--- Comes after `on_gradients` of all buckets.
---@param shared ddprt.Shared
---@param buckets ddprt.Contents[]
function weighting.after_policy(shared, buckets)
  local have_joined = shared.contributions:have_joined(comm.world())
  for index, contents in ipairs(buckets) do
    if not have_joined then unweight(shared, index, contents.buffer) end
  end
  local is_opaque = shared.streak >= 2 or shared.has_hidden_average
  shared.streak = have_joined and is_opaque and math.min(shared.streak + 1, 2) or 0
end

--- Joins, and returns what the gradients are still to be multiplied by.
---@param shared ddprt.Shared
---@param index integer
---@param buffer ddprt.Tensor
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
local function weight_of(shared, index, buffer, communicator, is_whole)
  local weight = shared.contributions:weight(index, communicator, is_whole)
  if is_whole and weight == shared.early_weights[index] then
    shared.early_weights[index] = nil
    return 1
  end
  unweight(shared, index, buffer)
  return weight
end

--- Notes which of a bucket's parameters no rank used, or gave a gradient in `contents`.
---@param shared ddprt.Shared
---@param index integer
---@param contents ddprt.Contents what is about to be averaged
---@param communicator ddprt.Comm whose ranks have joined
local function note_unused(shared, index, contents, communicator)
  local names = shared.contributions:unused(index)
  if shared.is_averaged[index] then
    local earlier = {}
    for name in pairs(shared.unused[index] or earlier) do
      earlier[name] = names[name]
    end
    shared.unused[index] = next(names) and unused.on_all(contents, earlier, communicator) or nil
  else
    shared.unused[index] = unused.before_hook(contents, names, communicator, shared.only_reduces)
  end
  shared.is_averaged[index] = true
end

--- For a reduction of the gradients. Returns this rank's weight. All ranks of the communicator call it.
---@param shared ddprt.Shared
---@param index integer
---@param contents ddprt.Contents
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
function weighting.before_average(shared, index, contents, communicator, is_whole)
  local weight = weight_of(shared, index, contents.buffer, communicator, is_whole)
  note_unused(shared, index, contents, communicator)
  return weight
end

--- For a reduction or a collective, in `on_gradients`, of something other than the gradients.
---@param shared ddprt.Shared
---@param index integer
---@param communicator ddprt.Comm
---@param contents ddprt.Contents? if it is a reduction, at once, of a tensor like the gradients
function weighting.before_other(shared, index, communicator, contents)
  shared.contributions:join(index, communicator)
  shared.has_hidden_average = shared.has_hidden_average or not shared.is_averaged[index]
  if contents then note_unused(shared, index, contents, communicator) end
end

--- Returns what is told of the collectives that `on_gradients` makes by itself, and not through a hook.
---@param shared ddprt.Shared
---@param buckets ddprt.Contents[]
---@return fun(communicator: ddprt.Comm, t: ddprt.Tensor)
function weighting.observer(shared, buckets)
  local by_storage = {}
  for index, contents in ipairs(buckets) do
    by_storage[assert((storage.placement(contents.buffer)))] = index
  end
  return function(communicator, t)
    if shared.is_reducing then return end
    local index = by_storage[storage.placement(t) or false]
    if not index then return weighting.before_other(shared, job.bucket, communicator) end
    local weight = weight_of(shared, index, buckets[index].buffer, communicator, true)
    if weight ~= 1 then weighting.scale(buckets[index].buffer, weight, shared.flag) end
  end
end

return weighting
