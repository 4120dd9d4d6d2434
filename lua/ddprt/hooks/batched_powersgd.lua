--- PowerSGD on the whole bucket, padded with zeros to one square matrix. The algorithm is in powersgd.lua.
local ddprt = require "ddprt"
local matrices = require "ddprt.hooks.shared.matrices"
local powersgd = require "ddprt.hooks.powersgd"

return ddprt.hook {
  name = "batched_powersgd",
  help = "a low-rank approximation of the whole bucket as one square matrix, with error feedback",
  options = powersgd.options,
  make = function(options)
    return powersgd.make(options, matrices.one_square)
  end,
}
