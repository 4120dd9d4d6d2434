local allreduce = require "ddprt.hooks.allreduce"
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"

---@type fun(rounds: integer, inner: ddprt.Hook): ddprt.Hook
return declare.hook {
  name = "warmup",
  help = "the exact mean for some rounds, and then another hook",
  arguments = "(rounds, inner)",
  make = function(rounds, inner)
    check.value("warmup: the number of rounds", rounds, check.whole)
    inner = declare.as_hook("warmup: the inner hook", inner)
    local exact = allreduce()
    return function(bucket)
      if bucket:round() <= rounds then
        bucket:call("warmup", exact)
      else
        bucket:call("inner", inner)
      end
    end
  end,
}
