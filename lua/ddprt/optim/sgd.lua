local ddprt = require "ddprt"
local elementwise = require "ddprt.optim.shared.elementwise"
local check = ddprt.check

return ddprt.optimizer {
  name = "sgd",
  guarded = true,
  help = "stochastic gradient descent, as PyTorch defines it",
  options = elementwise.with_options(nil, {
    momentum = { default = 0, kind = check.not_negative, help = "the share of the last update that is kept" },
    nesterov = { default = false, help = "Nesterov's momentum" },
    weight_decay = { default = 0, kind = check.not_negative, help = "the L2 penalty" },
  }),
  make = function(options)
    if options.nesterov and options.momentum == 0 then check.fail "sgd: nesterov needs a momentum over 0" end
    return elementwise.optimizer(options, { options.momentum > 0 and "velocity" or nil }, function(part, decay, lr)
      ddprt.update.sgd(part.weights, part.gradients, lr, {
        velocity = part.velocity,
        momentum = options.momentum,
        nesterov = options.nesterov,
        weight_decay = decay,
      })
    end)
  end,
}
