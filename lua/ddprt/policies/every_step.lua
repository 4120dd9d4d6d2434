local declare = require "ddprt.declare"

---@type fun(): ddprt.Policy
return declare.policy {
  name = "every_step",
  help = "reduces every gradient at every step",
  make = function()
    return {}
  end,
}
