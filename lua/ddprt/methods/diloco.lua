--- DiLoCo (Douillard et al., 2023): the ranks train apart with the job's optimizer, and the mean of their changes
--- drives an outer step with Nesterov's momentum.
local ddprt = require "ddprt"

local local_sgd = ddprt.policies.local_sgd

return ddprt.method {
  name = "diloco",
  help = "local steps of the job's optimizer, and an outer step of Nesterov's momentum on their mean",
  options = {
    period = { default = 30, kind = local_sgd.options.period.kind, help = "steps between averagings" },
    outer = { kind = ddprt.check.table, help = "the outer optimizer; by default { lr = 0.7, momentum = 0.9 }" },
  },
  make = function(options)
    return { policy = local_sgd { period = options.period, outer = options.outer or {} } }
  end,
}
