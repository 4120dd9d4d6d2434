--- AdamW (Loshchilov and Hutter, 2019): Adam whose weight decay shrinks the weights, and does not enter the gradient.
local adam = require "ddprt.optim.adam"
local ddprt = require "ddprt"
local elementwise = require "ddprt.optim.shared.elementwise"

return ddprt.optimizer {
  name = "adamw",
  guarded = true,
  help = "Adam with decoupled weight decay",
  options = elementwise.with_options(0.001, {
    betas = adam.options.betas,
    eps = adam.options.eps,
    weight_decay = {
      default = 0.01,
      kind = ddprt.check.not_negative,
      help = "a step takes lr times this share off a weight",
    },
  }),
  make = function(options)
    return adam.make(options, true)
  end,
}
