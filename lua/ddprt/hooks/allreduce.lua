local declare = require "ddprt.declare"

---@type fun(): ddprt.Hook
return declare.hook {
  name = "allreduce",
  help = "the exact mean",
  make = function()
    local function hook(bucket)
      bucket:sent(bucket:buffer())
      bucket:comm():allreduce(bucket:buffer(), "mean")
    end
    return hook
  end,
}
