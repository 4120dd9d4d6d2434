--- Freezing whose period follows the stable ratio: it grows by steps while few scalars are stable, and halves when
--- many are.
local ddprt = require "ddprt"
local freezing = require "ddprt.policies.freezing"
local check = ddprt.check

local OPTIONS = {
  period = { default = 8, kind = check.count, help = "steps until the first averaging" },
  target = { default = 0.5, kind = check.share, help = "the stable ratio over which the period halves" },
  increment = { default = 1, kind = check.whole, help = "steps that the period otherwise grows by" },
  max_period = { default = 64, kind = check.count, help = "the period that it grows to at most" },
}
for name, option in ddprt.pairs(freezing.options) do
  OPTIONS[name] = OPTIONS[name] or option
end

return ddprt.policy {
  name = "adaptive_frequency",
  help = "freezing, with a period that follows the stable ratio",
  options = OPTIONS,
  make = function(options)
    local inherited = {}
    for name in ddprt.pairs(freezing.options) do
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
