--- SparseLoCo (Sarfi et al., 2025): the ranks train apart with the job's optimizer, and now and then send a sparse,
--- 2-bit copy of their change. The hook's error feedback takes the place of DiLoCo's outer momentum.
local ddprt = require "ddprt"

local hook, period = ddprt.hooks.sparseloco.options, ddprt.policies.local_sgd.options.period

return ddprt.method {
  name = "sparseloco",
  help = "local steps, whose change goes through the hook sparseloco",
  options = {
    period = { default = 30, kind = period.kind, help = period.help },
    outer_lr = { default = 1, kind = ddprt.check.positive, help = "the weights move by this times the mean change" },
    decay = hook.decay,
    tile = hook.tile,
    k = hook.k,
    average = hook.average,
  },
  make = function(options)
    local sparse = { decay = options.decay, tile = options.tile, k = options.k, average = options.average }
    local outer = options.outer_lr ~= 1 and { lr = options.outer_lr, momentum = 0 } or nil
    return {
      hook = ddprt.hooks.sparseloco(sparse),
      policy = ddprt.policies.local_sgd { period = options.period, outer = outer },
    }
  end,
}
