local builtin = require "ddprt.builtin"
local screen = require "ddprt.sync.screen"

---@type fun(): ddprt.Hook
return builtin.declare {
  name = "allreduce",
  role = "hook",
  help = "the exact mean",
  make = function()
    local function hook(bucket)
      bucket:sent(bucket:buffer())
      bucket:comm():allreduce(bucket:buffer(), "mean")
    end
    screen.is_left_to[hook] = "result"
    return hook
  end,
}
