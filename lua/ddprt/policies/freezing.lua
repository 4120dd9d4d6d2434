--- Adaptive Parameter Freezing (Chen et al., 2021): local SGD in which scalars that only jitter are frozen, for longer
--- each time, and are not sent. Every rank works out the same mask from the averaged changes, so it never travels.
local ddprt = require "ddprt"
local periodic = require "ddprt.policies.shared.periodic"
local stability = require "ddprt.policies.shared.stability"
local check, compress = ddprt.check, ddprt.compress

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

---@param bucket ddprt.Bucket
local function anchor(bucket)
  bucket:state().anchor = bucket:weights():clone()
  stability.start(bucket)
end

return ddprt.policy {
  name = "freezing",
  starts_apart = true,
  help = "local SGD that freezes stable scalars, and sends only the others",
  options = {
    period = periodic.PERIOD,
    warmup = periodic.WARMUP,
    ema = stability.EMA,
    threshold = stability.THRESHOLD,
    tighten_at = { default = 0.8, kind = check.not_negative, help = "the stable ratio that halves the threshold" },
    check_every = { default = 1, kind = check.count, help = "averagings between checks of stability" },
  },
  make = function(options)
    return {
      on_start = function(run, state)
        run.expect_same("freezing", options)
        state.threshold, state.stable_ratio = options.threshold, 0
        periodic.start(run, state, options)
        periodic.after_warmup(run, state, anchor)
      end,
      on_gradients = periodic.warm_up,
      on_weights = function(bucket, state)
        if bucket:step() == state.due then return average(bucket, state, options) end
        local kept = bucket:state()
        if state.stable_ratio > 0 and kept.frozen > 0 then bucket:weights():where(kept.active, kept.anchor) end
      end,
      on_step = function(run, state)
        periodic.after_warmup(run, state, anchor)
        if run.step == state.due then
          if (state.averagings + 1) % options.check_every == 0 then
            state.stable_ratio = stability.ratio(run)
            if state.stable_ratio >= options.tighten_at then state.threshold = state.threshold / 2 end
          end
          periodic.advance(run, state, options)
        end
        run.log("period", state.period)
        run.log("stable_ratio", state.stable_ratio)
      end,
      on_finish = function(run, state)
        if not periodic.needs_last_round(run, state) then return end
        for _, bucket in ipairs(run.buckets) do
          average(bucket, state, options)
        end
      end,
      on_resize = periodic.on_resize,
    }
  end,
}
