local declare = require "ddprt.declare"

---@type fun(): ddprt.Hook
return declare.hook {
  name = "noop",
  help = "sends nothing, to measure the floor",
  replicas_differ = true,
  refuses_feedback = "noop sends nothing",
  make = function()
    local function hook() end
    return hook
  end,
}
