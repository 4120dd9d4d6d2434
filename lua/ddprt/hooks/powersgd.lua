local declare = require "ddprt.declare"
local low_rank = require "ddprt.hooks.low_rank"

---@type fun(options?: ddprt.PowerSgdOptions): ddprt.Hook
return declare.hook {
  name = "powersgd",
  help = "a low-rank approximation of each gradient matrix, with error feedback",
  options = low_rank.OPTIONS,
  make = function(options)
    return low_rank.hook(low_rank.each_gradient, options)
  end,
}
