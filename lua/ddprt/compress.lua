--- The fused kernels behind the built-in hooks, for users' hooks too.
local check = require "ddprt.base.check"
local freezing = require "ddprt.ffi.freezing"
local codecs = require "ddprt.ffi.codecs"

return check.strict("ddprt.compress", {
  apply_change = freezing.apply_change,
  check_stability = freezing.check_stability,
  pack_change = freezing.pack_change,
  low_rank = require "ddprt.ffi.lowrank",
  quantize_decode = codecs.quantize_decode,
  quantize_encode = codecs.quantize_encode,
  sign_decode = codecs.sign_decode,
  sign_encode = codecs.sign_encode,
  topk_decode = codecs.topk_decode,
  topk_encode = codecs.topk_encode,
})
