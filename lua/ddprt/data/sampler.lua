--- Which samples a rank takes at each step. Every epoch has a new order, the same on all ranks, and a step's samples
--- are the next ones of it, cut into a run for each rank. So 2 ranks of 64 see what 1 rank of 128 sees.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"
local generator = require "ddprt.ffi.generator"

---@class ddprt.Sampler
---@field steps_per_epoch integer samples too few for a last step are left out of that epoch
---@field package count integer
---@field package batch_size integer
---@field package seed integer
---@field package epoch integer
---@field package order ddprt.Tensor|false
local Sampler = {}
Sampler.__index = check.strict("a sampler", Sampler)

--- This rank's positions at a step, as i32 on the CPU.
---@param step integer from 1
---@return ddprt.Tensor
---@return integer epoch
function Sampler:positions(step)
  check.self(self, Sampler, "positions")
  local before = check.value("positions: the step", step, check.count) - 1
  local epoch, world = math.floor(before / self.steps_per_epoch) + 1, comm.world()
  if not self.order or epoch ~= self.epoch then
    local shuffler = generator.with_key("shared", generator.key_of(self.seed, "order", epoch))
    self.order, self.epoch = shuffler:sample(self.count, nil, { device = "cpu" }), epoch
  end
  local first = (before % self.steps_per_epoch * world.size + world.rank) * self.batch_size
  return self.order:narrow(1, first, self.batch_size):clone(), epoch
end

---@param count integer samples
---@param batch_size integer for each rank
---@param options? { seed: integer? } by default the run's
---@return ddprt.Sampler
return function(count, batch_size, options)
  check.value("sampler: the number of samples", count, check.count)
  check.value("sampler: the batch size", batch_size, check.count)
  local seed = check.options("sampler", options, { seed = { kind = check.whole, default = generator.seed } }).seed
  local ranks = comm.world().size
  if count < batch_size * ranks then
    blame.raise(
      "a step takes %d samples (%d ranks of batch_size %d), but the data has only %d",
      batch_size * ranks,
      ranks,
      batch_size,
      count
    )
  end
  local steps = math.floor(count / (batch_size * ranks))
  return setmetatable(
    { steps_per_epoch = steps, count = count, batch_size = batch_size, seed = seed, epoch = 0, order = false },
    Sampler
  )
end
