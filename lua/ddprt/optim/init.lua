--- The built-in optimizers. Each name is a function that makes one.
local check = require "ddprt.ffi.check"

--- Updates `bucket:weights()` from `bucket:buffer()`.
---@alias ddprt.Optimizer fun(bucket: ddprt.Bucket, state: table)

return check.strict("ddprt.optim", {
  sgd = require "ddprt.optim.sgd",
})
