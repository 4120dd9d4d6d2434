local ddprt = require "ddprt"

return ddprt.policy {
  name = "every_step",
  help = "reduces every gradient at every step",
  make = function()
    return {} -- without on_gradients, a policy reduces each bucket
  end,
}
