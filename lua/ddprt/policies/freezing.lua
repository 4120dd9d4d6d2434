--- Adaptive Parameter Freezing (Chen et al., 2021): local SGD in which scalars that only jitter are frozen, for longer
--- each time, and are not sent. Every rank works out the same mask from the averaged changes, so it never travels.
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local compress = require "ddprt.compress"
local resizing = require "ddprt.policies.resizing"
local schedule = require "ddprt.policies.schedule"
local stability = require "ddprt.policies.stability"

---@param bucket ddprt.Bucket
---@param state table
---@param options table
local function average(bucket, state, options)
  local weights, kept = bucket:weights(), bucket:state()
  local only_active = { mask = kept.active }
  -- The optimizer is done with the gradients, so their buffer is free.
  local change = compress.pack_change(weights, kept.anchor, { mask = kept.active, scratch = bucket:buffer() })
  bucket:reduce(change, only_active)
  compress.apply_change(weights, kept.anchor, change, only_active)
  if (state.averagings + 1) % options.check_every ~= 0 then
    kept.unchecked = kept.unchecked and kept.unchecked:add(change) or change:clone()
    return
  end
  if kept.unchecked then
    change:add(kept.unchecked)
    kept.unchecked:close()
    kept.unchecked = nil
  end
  stability.check(bucket, change, options.ema, state.threshold)
end

---@param run ddprt.Run
---@param state table
local function anchor_after_warmup(run, state)
  for _, bucket in ipairs(schedule.buckets_to_anchor(run, state)) do
    bucket:state().anchor = bucket:weights():clone()
    stability.start(bucket)
  end
end

---@class ddprt.FreezingOptions
---@field period? integer|fun(run: ddprt.Run, state: table): integer
---@field warmup? integer
---@field ema? number
---@field threshold? number
---@field tighten_at? number
---@field check_every? integer

---@type fun(options?: ddprt.FreezingOptions): ddprt.Policy
return declare.policy {
  name = "freezing",
  help = "local SGD that freezes stable scalars, and sends only the others",
  options = {
    period = schedule.PERIOD,
    warmup = schedule.WARMUP,
    ema = stability.EMA,
    threshold = stability.THRESHOLD,
    tighten_at = { kind = check.not_negative, default = 0.8, help = "the stable ratio that halves the threshold" },
    check_every = { kind = check.count, default = 1, help = "averagings between checks of stability" },
  },
  make = function(options)
    return resizing.with(resizing.follow_first, {
      on_start = function(run, state)
        run.expect_same("freezing", options)
        state.threshold, state.stable_ratio = options.threshold, 0
        schedule.start(run, state, options)
        anchor_after_warmup(run, state)
      end,
      on_gradients = schedule.warm_up,
      on_weights = function(bucket, state)
        if bucket:step() == state.due then return average(bucket, state, options) end
        local kept = bucket:state()
        if state.stable_ratio > 0 and kept.frozen > 0 then bucket:weights():where(kept.active, kept.anchor) end
      end,
      on_step = function(run, state)
        anchor_after_warmup(run, state)
        if run.step == state.due then
          if (state.averagings + 1) % options.check_every == 0 then
            state.stable_ratio = stability.ratio(run)
            if state.stable_ratio >= options.tighten_at then state.threshold = state.threshold / 2 end
          end
          schedule.advance(run, state, options)
        end
        run.log("period", state.period)
        run.log("stable_ratio", state.stable_ratio)
      end,
      on_finish = function(run, state)
        for _, bucket in ipairs(schedule.buckets_to_finish(run, state)) do
          average(bucket, state, options)
        end
      end,
    })
  end,
}
