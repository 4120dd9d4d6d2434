--- The fused kernels behind the built-in hooks, for users' hooks too.
local changes = require "ddprt.ffi.changes"
local check = require "ddprt.base.check"
local codecs = require "ddprt.ffi.codecs"
local scaled = require "ddprt.ffi.scaled"

return check.strict("ddprt.compress", {
  apply_change = changes.apply_change,
  check_stability = changes.check_stability,
  pack_change = changes.pack_change,
  low_rank = require "ddprt.ffi.lowrank",
  quantize_decode = codecs.quantize_decode,
  quantize_encode = codecs.quantize_encode,
  quantize_size = codecs.quantize_size,
  scaled_decode = scaled.decode,
  scaled_encode = scaled.encode,
  sign_decode = codecs.sign_decode,
  sign_encode = codecs.sign_encode,
  topk_decode = codecs.topk_decode,
  topk_encode = codecs.topk_encode,
})
