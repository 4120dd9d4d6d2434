--- The fused kernels behind the built-in hooks, for users' hooks too.
local check = require "ddprt.ffi.check"
local freezing = require "ddprt.ffi.freezing"

return check.strict("ddprt.compress", {
  apply_change = freezing.apply_change,
  check_stability = freezing.check_stability,
  pack_change = freezing.pack_change,
  low_rank = require "ddprt.ffi.lowrank",
})
