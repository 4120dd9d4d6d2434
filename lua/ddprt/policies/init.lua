--- The built-in policies. Each name is a constructor.
return {
  adaptive_frequency = require "ddprt.policies.adaptive_frequency",
  every_step = require "ddprt.policies.every_step",
  freezing = require "ddprt.policies.freezing",
  hierarchical = require "ddprt.policies.hierarchical",
  local_sgd = require "ddprt.policies.local_sgd",
  masked_accumulation = require "ddprt.policies.masked_accumulation",
  phases = require "ddprt.policies.phases",
}
