local ddprt = require "ddprt"

return ddprt.hook {
  name = "noop",
  help = "sends nothing, to measure the floor",
  replicas_differ = true,
  refuses_feedback = "noop sends nothing",
  make = function()
    return function() end
  end,
}
