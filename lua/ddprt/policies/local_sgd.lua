--- Local SGD (Stich, 2019): the ranks train apart, and now and then average their changes since a shared anchor. With
--- `outer` it is DiLoCo (Douillard et al., 2023), in which that average drives Nesterov's momentum.
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local compress = require "ddprt.compress"
local resizing = require "ddprt.policies.resizing"
local schedule = require "ddprt.policies.schedule"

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

---@param run ddprt.Run
---@param state table
local function anchor_after_warmup(run, state)
  for _, bucket in ipairs(schedule.buckets_to_anchor(run, state)) do
    bucket:state().anchor = bucket:weights():clone()
  end
end

---@class ddprt.LocalSgdOptions
---@field period? integer|fun(run: ddprt.Run, state: table): integer
---@field warmup? integer
---@field outer? { lr: number?, momentum: number? }

---@type fun(options?: ddprt.LocalSgdOptions): ddprt.Policy
return declare.policy {
  name = "local_sgd",
  help = "trains apart, and averages the change in the weights every so many steps",
  options = {
    period = schedule.PERIOD,
    warmup = schedule.WARMUP,
    outer = { kind = check.table, help = "DiLoCo's outer optimizer: { lr = 0.7, momentum = 0.9 }" },
  },
  make = function(options)
    local outer = options.outer and check.options("local_sgd: outer", options.outer, OUTER)
    if outer and outer.momentum >= 1 then blame.raise "local_sgd: outer: momentum must be under 1" end
    return resizing.with(resizing.follow_first, {
      on_start = function(run, state)
        run.expect_same("local_sgd", options)
        schedule.start(run, state, options)
        anchor_after_warmup(run, state)
      end,
      on_gradients = schedule.warm_up,
      on_weights = function(bucket, state)
        if bucket:step() == state.due then average(bucket, outer) end
      end,
      on_step = function(run, state)
        anchor_after_warmup(run, state)
        if run.step == state.due then schedule.advance(run, state, options) end
        run.log("period", state.period)
      end,
      on_finish = function(run, state)
        for _, bucket in ipairs(schedule.buckets_to_finish(run, state)) do
          average(bucket, outer)
        end
      end,
    })
  end,
}
