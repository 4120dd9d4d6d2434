local blame = require "ddprt.ffi.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.ffi.check"
local rates = require "ddprt.optim.rates"
local training = require "ddprt.ffi.training"
local values = require "ddprt.ffi.values"

---@type fun(options: { lr: number?, momentum: number?, nesterov: boolean?, weight_decay: number? }): ddprt.Optimizer
return builtin.declare {
  name = "sgd",
  role = "optimizer",
  help = "stochastic gradient descent, as PyTorch defines it",
  options = {
    lr = { kind = check.not_negative, help = "the learning rate" },
    momentum = { kind = check.not_negative, default = 0, help = "the share of the last update that is kept" },
    nesterov = { kind = check.boolean, default = false, help = "Nesterov's momentum" },
    weight_decay = { kind = check.not_negative, default = 0, help = "the L2 penalty" },
  },
  make = function(options)
    if options.nesterov and options.momentum == 0 then blame.raise "sgd: nesterov needs a momentum over 0" end
    local function optimizer(bucket, state)
      if options.momentum > 0 then state.velocity = state.velocity or values.zeros_like(bucket:weights()) end
      training.sgd(bucket:weights(), state.velocity, bucket:buffer(), bucket:lr(), options)
    end
    rates[optimizer] = options.lr
    return optimizer
  end,
}
