-- Streaming DiLoCo (Douillard et al., 2025): the buckets take turns to be averaged, and each averaging travels while
-- the next few steps run. The progress made in those steps is kept.
--   ddprt train -n 2 examples/mlp.lua --policy examples/policies/streaming_diloco.lua --set period=32 --set delay=4
local ddprt = require "ddprt"

local PERIOD, DELAY = ddprt.args.period or 16, ddprt.args.delay or 2
local OUTER_LR, MOMENTUM = 0.7, 0.5
assert(DELAY >= 0 and DELAY < PERIOD, "the delay must be shorter than the period")

local function send(bucket, kept)
  kept.sent = bucket:weights():clone()
  kept.averaging = bucket:reduce(ddprt.compress.pack_change(kept.sent, kept.anchor), { async = true })
end

local function merge(bucket, kept)
  local change = kept.averaging:wait()
  kept.velocity:mul(MOMENTUM):add(change)
  kept.anchor:add(change:add(kept.velocity, MOMENTUM), OUTER_LR)
  bucket:weights():sub(kept.sent):add(kept.anchor)
  kept.averaging, kept.sent = nil, nil
end

return {
  on_start = function(run)
    for index, bucket in ipairs(run.buckets) do
      local kept = bucket:state()
      kept.anchor, kept.velocity = bucket:weights():clone(), ddprt.zeros_like(bucket:weights())
      kept.due = run.step + math.ceil(PERIOD * index / #run.buckets)
    end
  end,
  on_gradients = function() end,
  on_weights = function(bucket)
    local kept = bucket:state()
    if bucket:step() == kept.due then send(bucket, kept) end
    if bucket:step() == kept.due + DELAY then
      merge(bucket, kept)
      kept.due = kept.due + PERIOD
    end
  end,
  on_finish = function(run)
    for _, bucket in ipairs(run.buckets) do
      local kept = bucket:state()
      if kept.averaging then merge(bucket, kept) end
      if run.is_ending then -- one more ordinary round, of what is not averaged yet
        send(bucket, kept)
        merge(bucket, kept)
      end
    end
  end,
}
