--- Local SGD (Stich, 2019): the ranks train apart, and now and then average their changes since a shared anchor. With
--- `outer` it is DiLoCo (Douillard et al., 2023), in which that average drives Nesterov's momentum.
local ddprt = require "ddprt"
local periodic = require "ddprt.policies.shared.periodic"
local check, compress = ddprt.check, ddprt.compress

local OUTER = { lr = { kind = check.positive, default = 0.7 }, momentum = { kind = check.not_negative, default = 0.9 } }

---@param bucket ddprt.Bucket
---@param outer? { lr: number, momentum: number }
local function average(bucket, outer)
  local weights, kept = bucket:weights(), bucket:state()
  -- The optimizer is done with the gradients, so their buffer is free.
  local change = bucket:reduce(compress.pack_change(weights, kept.anchor, { scratch = bucket:buffer() }))
  if outer then
    kept.velocity = kept.velocity and kept.velocity:mul(outer.momentum):add(change) or change:clone()
    change:add(kept.velocity, outer.momentum):mul(outer.lr)
  end
  compress.apply_change(weights, kept.anchor, change)
end

---@param bucket ddprt.Bucket
local function anchor(bucket)
  bucket:state().anchor = bucket:weights():clone()
end

return ddprt.policy {
  name = "local_sgd",
  starts_apart = true,
  help = "trains apart, and averages the change in the weights every so many steps",
  options = {
    period = periodic.PERIOD,
    warmup = periodic.WARMUP,
    outer = { kind = check.table, help = "DiLoCo's outer optimizer: { lr = 0.7, momentum = 0.9 }" },
  },
  make = function(options)
    local outer = options.outer and check.options("local_sgd: outer", options.outer, OUTER)
    if outer and outer.momentum >= 1 then check.fail "local_sgd: outer: momentum must be under 1" end
    return {
      on_start = function(run, state)
        run.expect_same("local_sgd", options)
        periodic.start(run, state, options)
        periodic.after_warmup(run, state, anchor)
      end,
      on_gradients = periodic.warm_up,
      on_weights = function(bucket, state)
        if bucket:step() == state.due then average(bucket, outer) end
      end,
      on_step = function(run, state)
        periodic.after_warmup(run, state, anchor)
        if run.step == state.due then periodic.advance(run, state, options) end
        run.log("period", state.period)
      end,
      on_finish = function(run, state)
        if not periodic.needs_last_round(run, state) then return end
        for _, bucket in ipairs(run.buckets) do
          average(bucket, outer)
        end
      end,
      on_resize = periodic.on_resize,
    }
  end,
}
