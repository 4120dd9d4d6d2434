--- Which samples a rank takes at each step. Every epoch has a new order, the same on all ranks, and a step's samples
--- are the next ones of it, split into a slice for each rank. So 2 ranks of 64 see what 1 rank of 128 sees.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local generator = require "ddprt.ffi.generator"
local order = require "ddprt.data.order"

---@class ddprt.Sampler
---@field steps_per_epoch integer samples too few for a last step are left out of that epoch
---@field package _batch_size integer
---@field package _slice_of fun(epoch: integer, first: integer, length: integer): ddprt.Tensor
local Sampler = {}
Sampler.__index = check.strict("a sampler", Sampler)

--- This rank's positions at a step, as i32 on the CPU.
---@param step integer from 1
---@return ddprt.Tensor
---@return integer epoch
function Sampler:positions(step)
  local before = check.value("positions: the step", step, check.count) - 1
  local epoch, world = math.floor(before / self.steps_per_epoch) + 1, comm.world()
  local first = (before % self.steps_per_epoch * world.size + world.rank) * self._batch_size
  return self._slice_of(epoch, first, self._batch_size):clone(), epoch
end

---@param samples integer|ddprt.Dataset their number, or the data set
---@param batch_size integer for each rank
---@param options? { seed: integer? } by default the run's
---@return ddprt.Sampler
return function(samples, batch_size, options)
  local set = dataset.kind.test(samples) and samples --[[@as ddprt.Dataset]]
  ---@type any
  local count = set and set.count or check.value("sampler: the number of samples", samples, check.count)
  if set and set._is_own then
    blame.raise "sampler: it divides the samples among the ranks, so it does not suit a skewed part"
  end
  check.value("sampler: the batch size", batch_size, check.count)
  local seed = check.options("sampler", options, { seed = { kind = check.whole } }).seed or generator.use_seed()
  local ranks = comm.world().size
  order.expect_one_step(count, ranks, batch_size, 1)
  local steps = math.floor(count / (batch_size * ranks))
  local slice_of = set and order.of(set, seed) or order.new(count, seed, "shared")
  return setmetatable({ steps_per_epoch = steps, _batch_size = batch_size, _slice_of = slice_of }, Sampler)
end
