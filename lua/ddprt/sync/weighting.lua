--- Weights the ranks' gradients before they are averaged, so that a plain mean is the mean over all their terms.
local builtin = require "ddprt.builtin"
local newest = require("ddprt.watch.loads").newest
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

--- Returns this rank's weight, and notes which of the bucket's parameters no rank used. All ranks of the communicator
--- call it.
---@param shared ddprt.Shared
---@param index integer
---@param contents ddprt.Contents
---@param communicator ddprt.Comm
---@param is_whole boolean whether all of the bucket will be averaged
---@return number
function weighting.before_average(shared, index, contents, communicator, is_whole)
  local weight, names = shared.contributions:weight(index, communicator, is_whole), shared.contributions:unused(index)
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
  return weight
end

--- For a collective that `on_gradients` makes by itself, and not through a hook.
---@param shared ddprt.Shared
---@param index integer
---@param contents ddprt.Contents
---@param communicator ddprt.Comm
---@param t ddprt.Tensor
function weighting.before_collective(shared, index, contents, communicator, t)
  if storage.placement(t) ~= storage.placement(contents.buffer) then
    return shared.contributions:join(index, communicator)
  end
  local weight = shared.contributions:weight(index, communicator, true)
  if weight ~= 1 then weighting.scale(contents.buffer, weight, shared.flag) end
end

return weighting
