--- One reduction, by default or for a policy: the gradients' weight, the mask, the hook, and the checks of its result.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local changes = require "ddprt.ffi.changes"
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local next = require("ddprt.base.next").interpreted
local slices = require "ddprt.sync.slices"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"
local training = require "ddprt.ffi.training"
local weighting = require "ddprt.sync.weighting"

---@class ddprt.ReduceOptions
---@field mask ddprt.Tensor? reduce only the scalars where it is true
---@field comm ddprt.Comm?
---@field hook ddprt.Hook?
---@field channel string|integer|nil
---@field async boolean?

--- One call, with no option left to its default.
---@class ddprt.ReduceCall: ddprt.ReduceOptions
---@field comm ddprt.Comm
---@field hook ddprt.Hook
---@field channel string|integer
---@field is_of_gradients boolean whether the policy gave no tensor
---@field digest? integer of the mask, if there are other ranks to compare it with
---@field weight? number this rank's, in the mean
---@field is_compared boolean? whether the ranks compare their results

---@param bucket ddprt.Bucket
---@param tensors ddprt.BucketTensors
---@param call ddprt.ReduceCall
local function run_hook(bucket, tensors, call)
  local context = bucket._context
  -- The engine checks the gradients, before the policy and after it. A policy's other tensors are checked here.
  if not call.is_of_gradients or call.weight ~= 1 then
    training.check_finite(tensors.buffer, context.flag, call.weight)
    context.may_have_flagged = context.may_have_flagged or not call.is_of_gradients
  end
  local differing_calls = context.differing_calls
  local is_measured = context.measure_every and context.run.step % context.measure_every == 0
  local exact = is_measured and context.error_meter:exact_mean(tensors.buffer, call.comm)
  buckets.run_hook(bucket, call.channel, call.hook, tensors, call.comm, false)
  if exact then context.error_meter:add(tensors.buffer, exact) end
  if not call.is_of_gradients then
    training.check_finite(tensors.buffer, call.async and context.late_flag or context.flag)
    context.may_have_flagged = true
  end
  if call.is_compared then
    context.replicas:expect_same_result(call.hook, tensors.buffer, call.comm, context.differing_calls > differing_calls)
  end
end

--- An asynchronous reduction does not carry the step's flag, and a collective after it would wait for it. So the flag
--- is sent first.
---@param context ddprt.Context
---@param reduced ddprt.Tensor
local function send_flag(context, reduced)
  training.check_finite(reduced, context.flag)
  local caller = task.current
  local carried = caller.flag
  caller.flag = nil
  comm.overhead_allreduce(context.comm, "the non-finite check", context.flag, "max")
  caller.flag, context.has_sent_flag = carried, true
end

--- Exchanges what the ranks must know of each other before they reduce. Sets the call's `weight` and `is_compared`.
---@param bucket ddprt.Bucket
---@param reduced ddprt.Tensor
---@param call ddprt.ReduceCall
local function prepare(bucket, reduced, call)
  local context, index, tensors, stage = bucket._context, bucket._index, bucket._tensors, task.current.stage
  local is_buffer, is_of_all_ranks = rawequal(reduced, tensors.buffer), call.comm.size == context.comm.size
  call.weight = 1
  if weighting.trains_apart(call.hook) then return end
  if is_buffer and not call.mask and is_of_all_ranks then
    context.is_reduced[index], context.replicas.hook = true, call.hook
  end
  call.is_compared = context.replicas:is_result_due(call.comm)
  if stage == "gradients" and is_buffer or stage and call.is_of_gradients then
    call.weight = weighting.before_average(context, index, tensors, call.comm, not call.mask)
  elseif stage == "gradients" and call.async then
    context.async_comm = call.comm
    if not task.current.has_waited then return end -- the ranks train apart, and none waits for another
    weighting.before_other(context, index, call.comm)
    if bucket:is_last() and is_of_all_ranks then send_flag(context, reduced) end
  elseif stage == "gradients" then
    context.contributions:join(index, call.comm) -- first, so that all ranks agree on the unused parameters
    local is_like_gradients = not call.mask and (context.late_unused or next(context.contributions:unused(index)))
    weighting.before_other(context, index, call.comm, is_like_gradients and slices.with_buffer(tensors, reduced) or nil)
  end
end

---@param bucket ddprt.Bucket
---@param t ddprt.Tensor whole, or packed already
---@param selected integer
---@param call ddprt.ReduceCall
local function run_masked(bucket, t, selected, call)
  local whole = bucket._tensors
  local mask, flat = call.mask:view(-1), t:view(-1)
  local expect_agreed = agreement.on_mask(call.comm, mask, selected, call.digest)
  if not call.async then expect_agreed() end
  if selected > 0 then
    local packed = flat:numel() == selected and flat or flat:pack(mask)
    run_hook(bucket, slices.packed(packed, { mask = mask, names = whole.names, wholes = whole.gradients }), call)
    if not rawequal(packed, flat) then
      flat:unpack(mask, packed)
      packed:close()
    end
  end
  expect_agreed()
end

--- Returns how many scalars the mask selects.
---@param mask ddprt.Tensor
---@param t ddprt.Tensor
---@param count integer the bucket's
---@return integer
local function expect_masked(mask, t, count)
  if mask:dtype() ~= "u8" then blame.raise("reduce: the mask must be u8, as t:ne(0) is, not %s", mask:dtype()) end
  if mask:numel() ~= count then
    blame.raise("reduce: the mask has %d elements, but the bucket has %d", mask:numel(), count)
  end
  local selected = changes.count(mask)
  if t:numel() ~= count and t:numel() ~= selected then
    local format = "reduce: the tensor has %d elements, but the bucket has %d, of which the mask selects %d"
    blame.raise(format, t:numel(), count, selected)
  end
  return selected
end

---@param bucket ddprt.Bucket
---@param t ddprt.Tensor?
---@param selected integer? by the mask
---@param call ddprt.ReduceCall
local function run(bucket, t, selected, call)
  local tensors = bucket._tensors
  if selected then return run_masked(bucket, t or tensors.buffer, selected, call) end
  run_hook(bucket, t and slices.with_buffer(tensors, t) or tensors, call)
end

--- Starts `run` in the background. The closure is here, as the JIT compiler gives up on a function that has one.
---@param bucket ddprt.Bucket
---@param t ddprt.Tensor?
---@param selected integer?
---@param call ddprt.ReduceCall
---@return ddprt.Handle
local function start_later(bucket, t, selected, call)
  local buffer = bucket._tensors.buffer
  local is_buffer = rawequal(t or buffer, buffer)
  call.mask = call.mask and call.mask:clone() -- the policy may change its own
  local reduction = { bucket = bucket._index, node = bucket._node, channel = call.channel, is_of_gradients = is_buffer }
  return bucket._context.background:start(reduction, function()
    run(bucket, t, selected, call)
  end, t or buffer)
end

--- Returns what it reduced, or with `async` a handle that gives that.
---@param bucket ddprt.Bucket
---@param t ddprt.Tensor? by default the gradients
---@param call ddprt.ReduceCall
---@return any
return function(bucket, t, call)
  local context, tensors, caller = bucket._context, bucket._tensors, task.current
  local reduced = t or tensors.buffer
  local selected = call.mask and expect_masked(call.mask, reduced, tensors.buffer:numel())
  call.digest = call.mask and call.comm.size > 1 and changes.digest(call.mask) or nil
  local is_buffer = rawequal(reduced, tensors.buffer)
  local seconds, traffic, was_reducing = caller.seconds, caller.traffic, caller.is_reducing
  local started = seconds and job.seconds() or spans.now()
  caller.traffic, caller.is_reducing = context.traffic, true
  context.background:complete_channel(bucket._node, call.channel) -- a hook's state serves one call at a time
  prepare(bucket, reduced, call)
  local handle
  if call.async then
    handle = start_later(bucket, t, selected, call)
  else
    run(bucket, t, selected, call)
    if caller.stage ~= "gradients" then -- there the scheduler adds the span
      spans.add("hook", bucket._index, started)
    elseif is_buffer and not context.only_reduces then
      context.reduced_versions[bucket._index] = journal.version(reduced)
    end
  end
  caller.traffic, caller.is_reducing = traffic, was_reducing
  caller.seconds = seconds and seconds + job.seconds() - started
  return handle or reduced
end
