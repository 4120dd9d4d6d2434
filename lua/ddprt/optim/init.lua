--- The built-in optimizers. Each name is a function that makes one.
local adam = require "ddprt.optim.adam"
local check = require "ddprt.base.check"

return check.strict("ddprt.optim", {
  adam = adam.adam,
  adamw = adam.adamw,
  sgd = require "ddprt.optim.sgd",
})
