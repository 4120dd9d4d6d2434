--- The methods that a bucket has for policies and optimizers.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local reduce = require "ddprt.sync.reduce"
local residuals = require "ddprt.sync.residuals"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"
require "ddprt.sync.optimizer_bucket"

---@class ddprt.Bucket
local Bucket = buckets.methods

---@param self ddprt.Bucket
---@param method string
local function expect_outside_hook(self, method)
  if self._in_hook then blame.raise("%s is for policies, so a hook cannot call it", method) end
end

--- The runtime keeps channels, flags and deferred gradients for whole buckets.
---@param self ddprt.Bucket
---@param method string
local function expect_whole(self, method)
  expect_outside_hook(self, method)
  if self._lr then
    blame.raise("%s needs a whole bucket, but a group's optimizer has a part: use bucket:comm()", method)
  end
end

local REDUCE = {
  mask = { kind = tensor.kind },
  comm = { kind = comm.kind },
  hook = { kind = declare.CALLABLE },
  channel = { kind = buckets.KEY },
  async = { kind = check.boolean },
}

--- Runs the job's hook on the gradients, or on `t`, a tensor of the bucket's size. Under a mask, `t` may hold just the
--- selected scalars. Returns what it reduced, or with `async` a handle that gives that.
---@param t ddprt.Tensor?
---@param options ddprt.ReduceOptions?
---@return any
---@overload fun(self: ddprt.Bucket, options: ddprt.ReduceOptions): any
function Bucket:reduce(t, options)
  if self._in_hook then
    blame.raise "reduce runs the job's hook, so a hook cannot call it: use bucket:comm():allreduce, or bucket:call"
  end
  expect_whole(self, "reduce")
  if type(t) == "table" and options == nil then
    t, options = nil, t
  end
  local call = options == nil and {} or check.options("reduce", options, REDUCE)
  call.hook = call.hook and declare.as_hook("reduce: the hook", call.hook) or self._hook or self._context.hook
  call.channel, call.comm = call.channel or (t and "deltas" or "gradients"), call.comm or self._comm
  call.is_of_gradients = t == nil
  if type(t) ~= "nil" then -- a NULL pointer equals nil
    local count = call.mask and tensor.is(t) and t:numel() or self._tensors.buffer:numel()
    buckets.expect_floats("reduce: the tensor", t, count)
  end
  return (reduce(self, t, call))
end

--- Returns what the hooks of a channel still owe on this rank, as a new flat tensor, and zeroes their residuals.
--- Returns nil if they keep none.
---@param channel string|integer
---@return ddprt.Tensor?
function Bucket:take_residual(channel)
  expect_whole(self, "take_residual")
  check.value("take_residual: the channel", channel, buckets.KEY)
  if self._context.guard then self._context.guard:settle_hooks() end
  self._context.background:complete_channel(self._node, channel)
  return residuals.take(self._node.inner[channel], self._tensors)
end

--- The channels on which the policy has reduced this bucket, sorted.
---@return (string|integer)[]
function Bucket:channels()
  expect_outside_hook(self, "channels")
  return check.sorted_keys(self._node.inner)
end

--- For optimizers: whether the ranks hold different gradients, and if so who left them so. Every rank calls it. Where a
--- hook has averaged them it costs nothing, since the engine checks hooks' results.
---@return false|"hook"|"policy"
function Bucket:gradients_differ()
  expect_outside_hook(self, "gradients_differ")
  local is_declared = self._context.differing_calls > 0
  if self._context.is_reduced[self._index] and not is_declared then return false end
  if not agreement.differences(self:comm(), { self._tensors.buffer }, "the comparison of the gradients")[1] then
    return false
  end
  return is_declared and "hook" or "policy"
end

--- Adds `t` to the next gradient that the optimizer gets, after its reduction.
---@param t ddprt.Tensor
function Bucket:defer(t)
  expect_whole(self, "defer")
  buckets.expect_floats("defer: the tensor", t, self._tensors.buffer:numel())
  self._node.deferred = (self._node.deferred or values.zeros_like(self._tensors.buffer)):add(t)
end

--- Has the optimizer update this bucket in this step, even if a gradient was not finite.
function Bucket:keep_update()
  expect_outside_hook(self, "keep_update")
  self._context.keeps_update[self._index] = true
  self._context.rollback:give_up()
end

--- For optimizers: the set of its parameters that no rank used in this step, by name. They must not move.
---@return table<string, boolean>
function Bucket:unused()
  expect_outside_hook(self, "unused")
  local names, all = {}, self._context.unused[self._index]
  if not all then return names end
  for _, name in ipairs(self._tensors.names) do
    names[name] = all[name] or nil
  end
  return names
end

--- Forgets the policy's state for this bucket, and that of the hooks on all channels.
function Bucket:reset()
  expect_whole(self, "reset")
  self._context.background:complete_channel(self._node)
  self._node.state, self._node.inner = {}, {}
end

--- The same bucket, with another hook in place of the job's.
---@param hook ddprt.Hook
---@return ddprt.Bucket
function Bucket:with_hook(hook)
  expect_whole(self, "with_hook")
  local other = buckets.new(self._context, self._index, self._node)
  other._hook = declare.as_hook("with_hook: the hook", hook)
  return other
end

--- A bucket for a policy or an optimizer, with a state of its own.
---@param context ddprt.Context
---@param index integer
---@return ddprt.Bucket
---@return ddprt.StateNode
return function(context, index)
  local node = { round = 0, state = {}, inner = {} }
  return buckets.new(context, index, node), node
end
