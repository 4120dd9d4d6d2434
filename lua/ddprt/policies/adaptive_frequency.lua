--- Freezing whose period follows the stable ratio: it grows by steps while few scalars are stable, and halves when
--- many are.
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local freezing = require "ddprt.policies.freezing"
local stability = require "ddprt.policies.stability"

local INHERITED = freezing.options

local OPTIONS = {
  period = { kind = check.count, default = 8, help = "steps until the first averaging" },
  target = { kind = stability.SHARE, default = 0.5, help = "the stable ratio over which the period halves" },
  increment = { kind = check.whole, default = 1, help = "steps that the period otherwise grows by" },
  max_period = { kind = check.count, default = 64, help = "the period that it grows to at most" },
}
for name, option in pairs(INHERITED) do
  OPTIONS[name] = OPTIONS[name] or option
end

---@class ddprt.AdaptiveFrequencyOptions: ddprt.FreezingOptions
---@field period? integer
---@field target? number
---@field increment? integer
---@field max_period? integer

---@type fun(options?: ddprt.AdaptiveFrequencyOptions): ddprt.Policy
return declare.policy {
  name = "adaptive_frequency",
  help = "freezing, with a period that follows the stable ratio",
  options = OPTIONS,
  make = function(options)
    local inherited = {}
    for name in pairs(INHERITED) do
      inherited[name] = options[name]
    end
    function inherited.period(run, state)
      if state.averagings == 0 then
        run.expect_same("adaptive_frequency", options)
        return options.period
      end
      if state.averagings % options.check_every ~= 0 then return state.period end
      if state.stable_ratio > options.target then return math.floor((state.period + 1) / 2) end
      return math.min(state.period + options.increment, options.max_period)
    end
    return freezing(inherited)
  end,
}
