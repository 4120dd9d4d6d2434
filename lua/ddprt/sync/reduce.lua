--- How a policy runs a hook.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local journal = require "ddprt.ffi.journal"
local newest = require("ddprt.watch.loads").newest
local scheduler = require "ddprt.sync.scheduler"
local screen = require "ddprt.sync.screen"
local selections = require "ddprt.sync.selection"
local spans = require "ddprt.ffi.spans"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local weighting = require "ddprt.sync.weighting"

---@class ddprt.Bucket
local Bucket = buckets.methods

---@class ddprt.ReduceOptions
---@field mask ddprt.Tensor? reduce only the scalars where it is true
---@field comm ddprt.Comm?
---@field hook ddprt.Hook?
---@field channel string|integer|nil
---@field async boolean?

local REDUCE = {
  mask = { kind = tensor.kind },
  comm = { kind = comm.kind },
  hook = { kind = check.callable },
  channel = { kind = buckets.KEY },
  async = { kind = check.boolean },
}

--- Runs the hook on contents that are ready for it.
---@param self ddprt.Bucket
---@param contents ddprt.Contents
---@param chosen table the options, with none left to its default
local function run_hook(self, contents, chosen)
  local place = buckets.insides(self)
  local shared = place.shared
  if not chosen.is_of_gradients then
    training.screen(contents.buffer, shared.flag)
    shared.has_screened = true
  end
  if chosen.weight ~= 1 then weighting.scale(contents.buffer, chosen.weight, shared.flag) end
  local differing_calls = shared.differing_calls
  if shared.measure_every and place.run.step % shared.measure_every == 0 then
    shared.error_meter:around(contents.buffer, chosen.comm, function()
      buckets.run_hook(self, chosen.channel, chosen.hook, contents, chosen.comm, false)
    end)
  else
    buckets.run_hook(self, chosen.channel, chosen.hook, contents, chosen.comm, false)
  end
  if not chosen.is_of_gradients then -- the engine sees to gradients, once the policy is done with them
    screen.result(contents.buffer, chosen.async and shared.late_flag or shared.flag)
    shared.has_screened = true
  end
  if chosen.is_compared then
    local is_declared = shared.differing_calls > differing_calls
    shared.replicas:expect_same_result(newest[chosen.hook] or chosen.hook, contents.buffer, chosen.comm, is_declared)
  end
end

--- An asynchronous reduction does not carry the step's flag, and a collective after it would wait for it.
---@param shared ddprt.Shared
---@param reduced ddprt.Tensor
local function send_flag(shared, reduced)
  training.screen(reduced, shared.flag)
  scheduler.without_flag(function()
    return comm.overhead_allreduce(comm.world(), "the non-finite check", shared.flag, "max")
  end)
  shared.has_sent_flag = true
end

--- Settles what the ranks that are about to reduce must know of each other.
---@param place ddprt.BucketPlace
---@param contents ddprt.Contents
---@param reduced ddprt.Tensor
---@param chosen table gets `weight` and `is_compared`
local function prepare(place, contents, reduced, chosen)
  local shared, is_buffer = place.shared, rawequal(reduced, contents.buffer)
  local is_gradients = shared.stage == "gradients" and is_buffer or shared.stage and chosen.is_of_gradients
  chosen.weight = 1
  if weighting.trains_apart(chosen.hook) then return end
  if is_buffer and not chosen.mask and chosen.comm.size == comm.world().size then
    shared.is_reduced[place.index], shared.replicas.hook = true, newest[chosen.hook] or chosen.hook
  end
  chosen.is_compared = shared.replicas:is_result_due(chosen.comm)
  if is_gradients then
    chosen.weight = weighting.before_average(shared, place.index, contents, chosen.comm, not chosen.mask)
  elseif shared.stage == "gradients" and chosen.async then
    shared.async_comm = chosen.comm
    if not shared.has_waited then return end -- so the ranks are apart, and none waits for another
    weighting.before_other(shared, place.index, chosen.comm)
    if place.is_last and chosen.comm.size == comm.world().size then send_flag(shared, reduced) end
  elseif shared.stage == "gradients" then
    shared.contributions:join(place.index, chosen.comm) -- first, so that all ranks know the same to be unused
    local is_like_gradients = not chosen.mask and next(shared.contributions:unused(place.index))
    local like = is_like_gradients and buckets.with_buffer(contents, reduced) or nil
    weighting.before_other(shared, place.index, chosen.comm, like)
  end
end

---@param self ddprt.Bucket
---@param t ddprt.Tensor whole, or packed already
---@param selected integer
---@param chosen table
local function run_masked(self, t, selected, chosen)
  local _, whole = buckets.insides(self)
  local mask, flat = chosen.mask:view(-1), t:view(-1)
  local expect_agreed = agreement.on_mask(chosen.comm, mask, selected)
  if not chosen.async then expect_agreed() end
  if selected > 0 then
    local packed = flat:numel() == selected and flat or flat:pack(mask)
    run_hook(self, selections.packed(packed, { mask = mask, names = whole.names, wholes = whole.gradients }), chosen)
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
  local selected = mask:norm(0)
  if t:numel() ~= count and t:numel() ~= selected then
    local format = "reduce: the tensor has %d elements, but the bucket has %d, of which the mask selects %d"
    blame.raise(format, t:numel(), count, selected)
  end
  return selected
end

--- For policies: runs the job's hook on the gradients, or on `t`, a tensor of the bucket's size. Under a mask, `t` may
--- hold just the selected scalars. Returns what it reduced, or with `async` a handle that gives that.
---@param t ddprt.Tensor?
---@param options ddprt.ReduceOptions?
---@return any
---@overload fun(self: ddprt.Bucket, options: ddprt.ReduceOptions): any
function Bucket:reduce(t, options)
  check.self(self, Bucket, "reduce")
  local place, contents, memory, in_hook = buckets.insides(self)
  if in_hook then
    blame.raise "reduce runs the job's hook, so a hook cannot call it: use bucket:comm():allreduce, or bucket:call"
  end
  if type(t) == "table" and options == nil then
    t, options = nil, t
  end
  local chosen, count = options == nil and {} or check.options("reduce", options, REDUCE), contents.buffer:numel()
  chosen.hook = chosen.hook and builtin.as_hook("reduce: the hook", chosen.hook) or place.hook
  chosen.channel, chosen.comm = chosen.channel or (t and "deltas" or "gradients"), chosen.comm or self:comm()
  chosen.is_of_gradients = t == nil
  if type(t) ~= "nil" then -- a NULL pointer equals nil
    buckets.expect_floats("reduce: the tensor", t, chosen.mask and tensor.is(t) and t:numel() or count)
  end
  local shared, reduced = place.shared, t or contents.buffer
  local selected = chosen.mask and expect_masked(chosen.mask, reduced, count)
  local seconds, started = collective.seconds, collective.seconds and job.seconds() or spans.now()
  local was_counting, was_reducing = shared.traffic:count(true), shared.is_reducing
  shared.is_reducing = true
  shared.background:complete_channel(memory, chosen.channel) -- a hook's state serves one call at a time
  prepare(place, contents, reduced, chosen)
  local function action()
    if selected then return run_masked(self, reduced, selected, chosen) end
    run_hook(self, t and buckets.with_buffer(contents, t) or contents, chosen)
  end
  local handle
  if chosen.async then
    chosen.mask = chosen.mask and chosen.mask:clone() -- the policy may move on to another
    local reducing = { bucket = place.index, memory = memory, channel = chosen.channel }
    reducing.is_of_gradients = rawequal(reduced, contents.buffer)
    handle = shared.background:start(reducing, action, reduced)
  else
    action()
    if shared.stage == "gradients" and not shared.only_reduces and rawequal(reduced, contents.buffer) then
      shared.reduced_versions[place.index] = journal.version(reduced)
    end
    spans.add("hook", place.index, not scheduler.is_calling() and started or nil) -- the scheduler has its own span
  end
  shared.is_reducing = was_reducing
  shared.traffic:count(was_counting)
  collective.seconds = seconds and seconds + job.seconds() - started
  return handle or reduced
end
