--- Which scalars are frozen, for the policies that freeze them. It keeps `active` (a mask), `frozen` (a count) and
--- `history` in each bucket's state.
local ddprt = require "ddprt"
local check = ddprt.check

local stability = {}

stability.EMA = {
  default = 0.95,
  kind = check.number("a number from 0 to under 1", function(ema)
    return ema >= 0 and ema < 1
  end),
  help = "the share of the moving averages that a check keeps",
}
stability.THRESHOLD = {
  default = 0.1,
  kind = check.not_negative,
  help = "a scalar is stable if its mean change is at most this share of its mean magnitude",
}

---@param bucket ddprt.Bucket
function stability.start(bucket)
  local kept = bucket:state()
  kept.active, kept.frozen, kept.history = ddprt.zeros_like(bucket:weights(), { dtype = "u8" }):fill(1), 0, {}
end

---@param bucket ddprt.Bucket
---@param change ddprt.Tensor of the active scalars, the same on all ranks
---@param ema number
---@param threshold number
function stability.check(bucket, change, ema, threshold)
  local kept = bucket:state()
  local count = ddprt.compress.check_stability(kept.active, kept.history, change, { ema = ema, threshold = threshold })
  kept.frozen = kept.active:numel() - count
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
