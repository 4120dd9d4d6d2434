--- How a policy runs a hook.
local blame = require "ddprt.ffi.blame"
local buckets = require "ddprt.sync.bucket"
local builtin = require "ddprt.builtin"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"

---@class ddprt.Bucket
local Bucket = buckets.methods

local REDUCE = { comm = { kind = comm.kind }, hook = { kind = check.callable }, channel = { kind = buckets.KEY } }

--- For policies: runs the job's hook on the gradients, or on `t`, a tensor of the bucket's size.
---@param t ddprt.Tensor?
---@param options? { comm: ddprt.Comm?, hook: ddprt.Hook?, channel: string? }
---@return ddprt.Tensor reduced
---@overload fun(self: ddprt.Bucket, options: table): ddprt.Tensor
function Bucket:reduce(t, options)
  check.self(self, Bucket, "reduce")
  local place, contents, _, in_hook = buckets.insides(self)
  if in_hook then
    blame.raise "reduce runs the job's hook, so a hook cannot call it: use bucket:comm():allreduce, or bucket:call"
  end
  if type(t) == "table" and options == nil then
    t, options = nil, t
  end
  local chosen = check.options("reduce", options, REDUCE)
  if t ~= nil then
    buckets.expect_floats("reduce: the tensor", t, contents.buffer:numel())
    contents = buckets.with_buffer(contents, t)
  end
  local hook = chosen.hook and builtin.as_hook("reduce: the hook", chosen.hook) or place.hook
  buckets.run_hook(self, chosen.channel or (t and "deltas" or "gradients"), hook, contents, chosen.comm, false)
  return t or contents.buffer
end

--- A bucket for a policy or an optimizer, with a state of its own.
---@param place ddprt.BucketPlace
---@param contents ddprt.Contents
---@return ddprt.Bucket
return function(place, contents)
  return buckets.new(place, contents, comm.world(), { round = 0, state = {}, inner = {} }, false, false)
end
