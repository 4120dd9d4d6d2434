--- Freezing on gradients. The ranks apply their own gradients, and every so many steps a correction that replaces the
--- sum of those with its average. Frozen scalars get no gradient, and are not sent.
local ddprt = require "ddprt"
local stability = require "ddprt.policies.shared.stability"
local check = ddprt.check

local CHANNEL = "accumulated"

---@param bucket ddprt.Bucket
---@param is_due boolean
---@param options table
local function accumulate(bucket, is_due, options)
  local gradient, kept = bucket:buffer(), bucket:state()
  bucket:keep_update() -- a skipped update would lose the correction
  if kept.frozen > 0 then gradient:where(kept.active, 0) end
  kept.sum:add(gradient)
  if not is_due then return end
  local average = bucket:reduce(kept.sum:pack(kept.active), { mask = kept.active, channel = CHANNEL })
  gradient:sub(kept.sum):add(kept.sum:unpack(kept.active, average))
  kept.sum:fill(0)
  stability.check(bucket, average, options.ema, options.threshold)
  average:close()
end

--- Averages the replicas exactly, and adds the hook's residual to the next gradient.
---@param run ddprt.Run
local function settle(run)
  for _, bucket in ipairs(run.buckets) do
    run.comm:allreduce(bucket:weights(), "mean")
    local owed = bucket:take_residual(CHANNEL)
    if owed then bucket:defer(run.comm:allreduce(owed, "mean")) end
    bucket:reset()
  end
  run.average_replicas()
end

--- A run's last round. No optimizer step follows, so the correction goes to the weights as plain SGD would take it.
---@param run ddprt.Run
local function correct_weights(run)
  for _, bucket in ipairs(run.buckets) do
    local kept = bucket:state()
    local average = bucket:reduce(kept.sum:pack(kept.active), { mask = kept.active, channel = CHANNEL })
    bucket:weights():add(kept.sum, run.lr):sub(kept.sum:unpack(kept.active, average), run.lr)
  end
end

---@param run ddprt.Run
---@param state table
---@param options table
local function end_period(run, state, options)
  state.checks, state.due = state.checks + 1, run.step + options.period
  if options.reset_every and state.checks % options.reset_every == 0 then
    for _, bucket in ipairs(run.buckets) do
      bucket:state().active:fill(1)
      bucket:state().frozen = 0
    end
  end
  local active_share
  state.stable_ratio, active_share = stability.ratio(run)
  state.has_switched = options.switch_below ~= nil and active_share <= options.switch_below
  if state.has_switched then settle(run) end
end

return ddprt.policy {
  name = "masked_accumulation",
  starts_apart = true,
  help = "applies local gradients, and averages the sums of the unstable ones every so many steps",
  options = {
    period = { default = 8, kind = check.count, help = "steps between averagings" },
    ema = stability.EMA,
    threshold = stability.THRESHOLD,
    switch_below = { kind = check.share, help = "the active share from which every step reduces every gradient" },
    reset_every = { kind = check.count, help = "checks after which all scalars wake" },
  },
  make = function(options)
    return {
      on_start = function(run, state)
        run.expect_same("masked_accumulation", options)
        state.due, state.checks, state.stable_ratio, state.has_switched = run.step + options.period, 0, 0, false
        for _, bucket in ipairs(run.buckets) do
          stability.start(bucket)
          bucket:state().sum = ddprt.zeros_like(bucket:buffer())
        end
      end,
      on_gradients = function(bucket, state)
        if state.has_switched then return bucket:reduce() end
        accumulate(bucket, bucket:step() == state.due, options)
      end,
      on_step = function(run, state)
        if run.step == state.due and not state.has_switched then end_period(run, state, options) end
        run.log("period", state.has_switched and 1 or options.period)
        run.log("stable_ratio", state.has_switched and 0 or state.stable_ratio)
      end,
      on_finish = function(run, state)
        if state.has_switched then return end
        if not run.is_ending then return settle(run) end
        if run.step > state.due - options.period then correct_weights(run) end
      end,
    }
  end,
}
