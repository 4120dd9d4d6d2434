local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local common = require "ddprt.optim.common"
local training = require "ddprt.ffi.training"

---@type fun(options: table?): ddprt.Optimizer
return declare.optimizer {
  name = "sgd",
  help = "stochastic gradient descent, as PyTorch defines it",
  options = common.with_options(nil, {
    momentum = { kind = check.not_negative, default = 0, help = "the share of the last update that is kept" },
    nesterov = { kind = check.boolean, default = false, help = "Nesterov's momentum" },
    weight_decay = { kind = check.not_negative, default = 0, help = "the L2 penalty" },
  }),
  make = function(options)
    if options.nesterov and options.momentum == 0 then blame.raise "sgd: nesterov needs a momentum over 0" end
    return common.elementwise(options, { options.momentum > 0 and "velocity" or nil }, function(part, decay, lr)
      local settings = { momentum = options.momentum, nesterov = options.nesterov, weight_decay = decay }
      training.sgd(part.weights, part.velocity, part.gradients, lr, settings)
    end)
  end,
}
