--- Data sets, and the order in which ranks draw from them.
local check = require "ddprt.ffi.check"

---@class ddprt.Data
---@field train ddprt.Dataset
---@field test ddprt.Dataset?

return check.strict("ddprt.data", {
  dataset = require("ddprt.data.dataset").new,
  fashion_mnist = require "ddprt.data.fashion_mnist",
  sampler = require "ddprt.data.sampler",
})
