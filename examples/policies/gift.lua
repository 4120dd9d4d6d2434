-- GIFT (Chen et al., 2023): local SGD whose period halves when the ranks' changes have stopped growing less consistent.
-- The consistency C is the mean over scalars of |EMA(mean d)| / EMA(mean |d|), where d is a rank's change in a round.
--   ddprt train -n 4 examples/mlp.lua --policy 'dofile "examples/policies/gift.lua" {period=64}'
local ddprt = require "ddprt"
local check, compress = ddprt.check, ddprt.compress

--- Averages the changes, and moves both EMAs. They are linear, so each rank keeps the EMA of its own |d|.
local function average(bucket, ema)
  local weights, kept = bucket:weights(), bucket:state()
  local d = compress.pack_change(weights, kept.anchor, { scratch = bucket:buffer() })
  kept.magnitude:mul(ema):add(d:clone():abs(), 1 - ema)
  kept.direction:mul(ema):add(bucket:reduce(d), 1 - ema)
  compress.apply_change(weights, kept.anchor, d)
end

--- A scalar that never moved counts as 0. Only a lossy hook can take a ratio over 1.
local sum_of_ratios = ddprt.fuse(function(direction, magnitude)
  return direction:clone():abs():div(magnitude):clamp(nil, 1):where(magnitude:gt(0), 0):sum()
end)

--- Each rank works out a share of the scalars, which takes half the traffic of an all-reduce.
local function consistency(run)
  local comm, sum, count = run.comm, 0, 0
  for _, bucket in ipairs(run.buckets) do
    local kept, n = bucket:state(), bucket:weights():numel()
    local magnitude = comm:reduce_scatter(kept.magnitude, "mean")
    local first = comm.rank * math.floor(n / comm.size) + math.min(comm.rank, n % comm.size)
    sum, count = sum + sum_of_ratios(kept.direction:narrow(1, first, magnitude:numel()), magnitude), count + n
  end
  return run.agree(sum, "sum") / count
end

local function start_again(run, state, period, window)
  state.period, state.window, state.lowest, state.rounds_above = period, window, math.huge, 0
  for _, bucket in ipairs(run.buckets) do
    local kept = bucket:state()
    kept.direction, kept.magnitude = ddprt.zeros_like(kept.anchor), ddprt.zeros_like(kept.anchor)
  end
end

local function tune(run, state)
  local c = consistency(run)
  run.log("consistency", c)
  if c < state.lowest then
    state.lowest, state.rounds_above = c, 0
  else
    state.rounds_above = state.rounds_above + 1
  end
  if state.rounds_above == state.window then start_again(run, state, math.ceil(state.period / 2), 2 * state.window) end
end

return ddprt.policy {
  name = "gift",
  starts_apart = true,
  options = {
    period = { default = 32, kind = check.count, help = "steps between averagings, at first" },
    window = { default = 5, kind = check.count, help = "rounds with no new minimum that halve the period, at first" },
    ema = { default = 0.99, kind = check.share, help = "the share of each average that a round keeps" },
  },
  make = function(options)
    return {
      on_start = function(run, state)
        for _, bucket in ipairs(run.buckets) do
          bucket:state().anchor = bucket:weights():clone()
        end
        start_again(run, state, options.period, options.window)
        state.averaged_at = run.step
      end,
      on_gradients = function() end,
      on_weights = function(bucket, state)
        if bucket:step() == state.averaged_at + state.period then average(bucket, options.ema) end
      end,
      on_step = function(run, state)
        if run.step == state.averaged_at + state.period then
          state.averaged_at = run.step
          if state.period > 1 then tune(run, state) end
        end
        run.log("period", state.period)
      end,
      on_finish = function(run, state) -- a run that ends between two averagings gets one more round
        if not run.is_ending or run.step == state.averaged_at then return end
        for _, bucket in ipairs(run.buckets) do
          average(bucket, options.ema)
        end
      end,
    }
  end,
}
