--- ddprt's public names. docs/ describes them; every other module is private.
local check = require "ddprt.base.check"
local values = require "ddprt.ffi.values"
require "ddprt.ffi.arithmetic"
require "ddprt.ffi.selection"

---@class ddprt
local ddprt = {
  version = require("ddprt.ffi.library").version,
  args = require("ddprt.settings").args,
  seed = require("ddprt.train.seed").set,
  seconds = require("ddprt.ffi.job").seconds,

  tensor = values.tensor,
  zeros = values.zeros,
  zeros_like = values.zeros_like,
  is_tensor = require("ddprt.ffi.tensor").is,
  generator = require("ddprt.ffi.generator").new,
  world = require("ddprt.ffi.comm").world,
  sharded = require("ddprt.sharded").new,
  checkpoint = require "ddprt.checkpoint",

  hook = require "ddprt.hooks.declare",
  hooks = require "ddprt.hooks",
  policies = require "ddprt.policies",
  compress = require "ddprt.compress",
  nn = require "ddprt.nn",
  optim = require "ddprt.optim",
  schedules = require "ddprt.optim.schedules",
  data = require "ddprt.data",

  train = require "ddprt.train.loop",
  trainer = require("ddprt.train.trainer").new,
}

return check.strict("ddprt", ddprt)
