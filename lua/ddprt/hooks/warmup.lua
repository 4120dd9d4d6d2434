local ddprt = require "ddprt"
local check = ddprt.check

return ddprt.hook {
  name = "warmup",
  help = "the exact mean for some rounds, and then another hook",
  arguments = "(rounds, inner)",
  make = function(rounds, inner)
    check.value("warmup: the number of rounds", rounds, check.whole)
    inner = check.hook("warmup: the inner hook", inner)
    local exact = ddprt.hooks.allreduce()
    return function(bucket)
      if bucket:round() <= rounds then
        bucket:call("warmup", exact)
      else
        bucket:call("inner", inner)
      end
    end
  end,
}
