--- The built-in hooks. Each name is a constructor.
return {
  allreduce = require "ddprt.hooks.allreduce",
  batched_powersgd = require "ddprt.hooks.batched_powersgd",
  bf16 = require "ddprt.hooks.bf16",
  demo = require "ddprt.hooks.demo",
  error_feedback = require "ddprt.hooks.error_feedback",
  fp16 = require "ddprt.hooks.fp16",
  noop = require "ddprt.hooks.noop",
  per_parameter = require "ddprt.hooks.per_parameter",
  powersgd = require "ddprt.hooks.powersgd",
  quantize = require "ddprt.hooks.quantize",
  quantized_allreduce = require "ddprt.hooks.quantized_allreduce",
  sign = require "ddprt.hooks.sign",
  sparseloco = require "ddprt.hooks.sparseloco",
  topk = require "ddprt.hooks.topk",
  warmup = require "ddprt.hooks.warmup",
}
