--- Which scalars are frozen, for the policies that freeze them. It keeps `active` (a mask), `frozen` (a count) and
--- `history` in each bucket's state.
local check = require "ddprt.base.check"
local compress = require "ddprt.compress"
local freezing = require "ddprt.ffi.freezing"
local values = require "ddprt.ffi.values"

local stability = { EMA = freezing.EMA, THRESHOLD = freezing.THRESHOLD }

stability.SHARE = check.finite("a number from 0 to 1", function(share)
  return share >= 0 and share <= 1
end)

---@param bucket ddprt.Bucket
function stability.start(bucket)
  local kept = bucket:state()
  kept.active, kept.frozen, kept.history = values.zeros_like(bucket:weights(), { dtype = "u8" }):fill(1), 0, {}
end

---@param bucket ddprt.Bucket
---@param change ddprt.Tensor of the active scalars, the same on all ranks
---@param ema number
---@param threshold number
function stability.check(bucket, change, ema, threshold)
  local kept = bucket:state()
  compress.check_stability(kept.active, kept.history, change, { ema = ema, threshold = threshold })
  kept.frozen = kept.active:numel() - kept.active:norm(0)
end

--- The frozen share of the whole model, and the active share.
---@param run ddprt.Run
---@return number stable
---@return number active
function stability.ratio(run)
  local frozen, count = 0, 0
  for _, bucket in ipairs(run.buckets) do
    frozen, count = frozen + bucket:state().frozen, count + bucket:weights():numel()
  end
  return frozen / math.max(count, 1), (count - frozen) / math.max(count, 1)
end

return stability
