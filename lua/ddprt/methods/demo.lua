--- DeMo (Peng, Quesnelle and Kingma, 2024) as a whole optimizer: w = (1 - lr weight_decay) w - lr sign. With no
--- momentum, SGD's weight decay is the decoupled one. Clipping would only shrink the signs, so it is turned off.
local ddprt = require "ddprt"

local hook, sgd = ddprt.hooks.demo.options, ddprt.optim.sgd.options

return ddprt.method {
  name = "demo",
  help = "decoupled momentum: the hook demo, whose signs plain SGD follows",
  options = {
    decay = hook.decay,
    tile = hook.tile,
    k = hook.k,
    average = hook.average,
    lr = sgd.lr,
    weight_decay = {
      default = 0,
      kind = ddprt.check.not_negative,
      help = "a step takes lr times this share off a weight",
    },
    no_decay = sgd.no_decay,
  },
  make = function(options)
    return {
      hook = ddprt.hooks.demo { decay = options.decay, tile = options.tile, k = options.k, average = options.average },
      optimizer = ddprt.optim.sgd { lr = options.lr, weight_decay = options.weight_decay, no_decay = options.no_decay },
      clip_norm = false,
    }
  end,
}
