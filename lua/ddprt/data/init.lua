--- Data sets, and the order in which ranks draw from them.
local check = require "ddprt.base.check"

---@class ddprt.Datasets
---@field train ddprt.Dataset
---@field test? ddprt.Dataset

--- What a job trains on.
---@class ddprt.Data
---@field train ddprt.Dataset|ddprt.BatchSource
---@field test? ddprt.Dataset|ddprt.BatchSource

return check.strict("ddprt.data", {
  dataset = require("ddprt.data.dataset").new,
  read = require("ddprt.data.array").read,
  cifar10 = require "ddprt.data.cifar10",
  fashion_mnist = require "ddprt.data.fashion_mnist",
  text = require "ddprt.data.text",
  tokens = require "ddprt.data.tokens",
  csv = require "ddprt.data.csv",
  split = require("ddprt.data.split").at_random,
  normalize = require "ddprt.data.normalize",
  skew = require "ddprt.data.skew",
  sampler = require "ddprt.data.sampler",
})
