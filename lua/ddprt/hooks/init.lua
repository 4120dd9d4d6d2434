--- The built-in hooks. Each name is a function that makes one.
local check = require "ddprt.ffi.check"

--- Leaves the ranks' average, or an estimate of it, in `bucket:buffer()`.
---@alias ddprt.Hook fun(bucket: ddprt.Bucket, state: table): any

return check.strict("ddprt.hooks", {
  allreduce = require "ddprt.hooks.allreduce",
  noop = require "ddprt.hooks.noop",
  powersgd = require "ddprt.hooks.powersgd",
  warmup = require "ddprt.hooks.warmup",
})
