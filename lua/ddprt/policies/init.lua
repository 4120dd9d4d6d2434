--- The built-in policies. Each name is a function that makes one.
local check = require "ddprt.ffi.check"

---@class ddprt.Policy
---@field on_start? fun(run: ddprt.Run, state: table)
---@field on_gradients? fun(bucket: ddprt.Bucket, state: table)
---@field on_weights? fun(bucket: ddprt.Bucket, state: table)
---@field on_step? fun(run: ddprt.Run, state: table)
---@field on_finish? fun(run: ddprt.Run, state: table)

return check.strict("ddprt.policies", {
  every_step = require "ddprt.policies.every_step",
})
