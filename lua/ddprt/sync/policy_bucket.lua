--- What a policy can do with a bucket, besides `reduce`.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local residuals = require "ddprt.sync.residuals"
local rollback = require "ddprt.sync.rollback"
local values = require "ddprt.ffi.values"
require "ddprt.sync.reduce"

---@class ddprt.BucketPlace
---@field shared ddprt.Shared

---@class ddprt.Memory
---@field deferred ddprt.Tensor? a policy's: what to add to the next gradient

---@class ddprt.Bucket
local Bucket = buckets.methods

---@param self ddprt.Bucket
---@param method string
---@return ddprt.BucketPlace
---@return ddprt.Contents
---@return ddprt.Memory
local function insides(self, method)
  check.self(self, Bucket, method)
  local place, contents, memory, in_hook = buckets.insides(self)
  if in_hook then blame.raise("%s is for policies, so a hook cannot call it", method) end
  return place, contents, memory
end

--- Returns what the hooks of a channel still owe on this rank, as a new flat tensor, and lets them off it. nil if they
--- keep no residual.
---@param channel string|integer
---@return ddprt.Tensor?
function Bucket:take_residual(channel)
  local place, contents, memory = insides(self, "take_residual")
  check.value("take_residual: the channel", channel, buckets.KEY)
  place.shared.background:complete_channel(memory, channel)
  return residuals.take(memory.inner[channel], contents)
end

--- The channels on which the policy has reduced this bucket, sorted.
---@return (string|integer)[]
function Bucket:channels()
  local _, _, memory = insides(self, "channels")
  return check.sorted_keys(memory.inner)
end

--- For optimizers: whether the ranks hold different gradients, and if so who left them so. Every rank calls it. Where a
--- hook has averaged them it costs nothing, since the engine checks hooks' results.
---@return false|"hook"|"policy"
function Bucket:gradients_differ()
  local place, contents = insides(self, "gradients_differ")
  local is_declared = place.shared.differing_calls > 0
  if place.shared.is_reduced[place.index] and not is_declared then return false end
  if not agreement.differences(self:comm(), { contents.buffer }, "the comparison of the gradients")[1] then
    return false
  end
  return is_declared and "hook" or "policy"
end

--- Adds `t` to the next gradient that the optimizer gets, after its reduction.
---@param t ddprt.Tensor
function Bucket:defer(t)
  local _, contents, memory = insides(self, "defer")
  buckets.expect_floats("defer: the tensor", t, contents.buffer:numel())
  memory.deferred = (memory.deferred or values.zeros_like(contents.buffer)):add(t)
end

--- Has the optimizer update this bucket in this step, even if a gradient was not finite.
function Bucket:keep_update()
  local place = insides(self, "keep_update")
  place.shared.keeps_update[place.index] = true
  rollback.give_up()
end

--- For optimizers: the set of its parameters that no rank used in this step, by name. They must not move.
---@return table<string, boolean>
function Bucket:unused()
  local place, names = insides(self, "unused"), {}
  for name in pairs(place.shared.unused[place.index] or names) do
    names[name] = true
  end
  return names
end

--- Forgets the policy's state for this bucket, and that of the hooks on all channels.
function Bucket:reset()
  local place, _, memory = insides(self, "reset")
  place.shared.background:complete_channel(memory)
  memory.state, memory.inner = {}, {}
end

--- The same bucket, with another hook in place of the job's.
---@param hook ddprt.Hook
---@return ddprt.Bucket
function Bucket:with_hook(hook)
  local place, contents, memory = insides(self, "with_hook")
  local other = setmetatable({ hook = builtin.as_hook("with_hook: the hook", hook) }, { __index = place })
  return buckets.new(other, contents, self:comm(), memory, false, false)
end

--- A bucket for a policy or an optimizer, with a state of its own.
---@param place ddprt.BucketPlace
---@param contents ddprt.Contents
---@return ddprt.Bucket
---@return ddprt.Memory
return function(place, contents)
  local memory = { round = 0, state = {}, inner = {} }
  return buckets.new(place, contents, comm.world(), memory, false, false), memory
end
