--- The built-in optimizers. Each name is a constructor.
return {
  adam = require "ddprt.optim.adam",
  adamw = require "ddprt.optim.adamw",
  groups = require "ddprt.optim.groups",
  muon = require "ddprt.optim.muon",
  sgd = require "ddprt.optim.sgd",
}
