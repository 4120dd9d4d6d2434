local declare = require "ddprt.declare"
local low_rank = require "ddprt.hooks.low_rank"

---@type fun(options?: ddprt.PowerSgdOptions): ddprt.Hook
return declare.hook {
  name = "batched_powersgd",
  help = "a low-rank approximation of the whole bucket as one square matrix, with error feedback",
  options = low_rank.OPTIONS,
  make = function(options)
    return low_rank.hook(low_rank.one_square, options)
  end,
}
