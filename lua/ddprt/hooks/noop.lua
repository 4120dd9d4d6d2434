local builtin = require "ddprt.builtin"

---@type fun(): ddprt.Hook
return builtin.declare {
  name = "noop",
  role = "hook",
  help = "sends nothing, to measure the floor",
  replicas_differ = true,
  make = function()
    local function hook() end
    builtin.refuses_feedback[hook] = "noop sends nothing"
    return hook
  end,
}
