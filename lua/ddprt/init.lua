--- ddprt's public names, each loaded when it is first read. docs/ describes them; every other module is private.
local check = require "ddprt.base.check"
local values = require "ddprt.ffi.values"
require "ddprt.ffi.arithmetic"
require "ddprt.ffi.codes"
require "ddprt.ffi.decompose"
require "ddprt.ffi.reductions"
require "ddprt.ffi.selection"

---@class ddprt
---@field [string] any
local ddprt = {
  version = require("ddprt.ffi.library").version,
  next = require("ddprt.base.next").interpreted,
  pairs = require "ddprt.base.pairs",
  tensor = values.tensor,
  zeros = values.zeros,
  zeros_like = values.zeros_like,
  cat = require("ddprt.ffi.tiles").cat,
  is_tensor = require("ddprt.ffi.tensor").is,
}

--- Each name's module, and its field there unless it is the whole module.
local LAZY = {
  args = { "ddprt.settings", "args" },
  seed = { "ddprt.train.seed", "set" },
  seconds = { "ddprt.ffi.job", "public_seconds" },
  generator = { "ddprt.ffi.generator", "new" },
  fuse = { "ddprt.script.fuse" },
  world = { "ddprt.ffi.comm", "world" },
  sharded = { "ddprt.sharded", "new" },
  checkpoint = { "ddprt.checkpoint" },

  hook = { "ddprt.declare", "hook" },
  policy = { "ddprt.declare", "policy" },
  optimizer = { "ddprt.declare", "optimizer" },
  method = { "ddprt.declare", "method" },
  schedule = { "ddprt.declare", "schedule" },
  check = { "ddprt.declare.check" },
  picks = { "ddprt.declare.selector", "public_picks" },
  update = { "ddprt.ffi.update" },
  hooks = { "ddprt.hooks" },
  policies = { "ddprt.policies" },
  compress = { "ddprt.compress" },
  nn = { "ddprt.nn" },
  optim = { "ddprt.optim" },
  methods = { "ddprt.methods" },
  schedules = { "ddprt.optim.schedules" },
  data = { "ddprt.data" },

  train = { "ddprt.train.loop" },
  trainer = { "ddprt.train.trainer", "new" },
}

--- The built-ins' folders cannot reach `check`, so their tables are made strict here.
local IS_BUILT_IN = { hooks = true, policies = true, optim = true, methods = true, schedules = true }

---@param name string
---@return any
local function load_name(name)
  local module, field = require(LAZY[name][1]), LAZY[name][2]
  if field then return module[field] end
  return IS_BUILT_IN[name] and check.strict("ddprt." .. name, module) or module
end

return check.strict("ddprt", ddprt, LAZY, load_name)
