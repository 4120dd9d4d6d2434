--- The fused kernels behind the built-in hooks, for users' hooks too.
local check = require "ddprt.ffi.check"

return check.strict("ddprt.compress", {
  low_rank = require "ddprt.ffi.lowrank",
})
