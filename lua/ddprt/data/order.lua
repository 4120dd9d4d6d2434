--- The order of an epoch's samples, which follows from the seed and the epoch alone.
local blame = require "ddprt.base.blame"
local generator = require "ddprt.ffi.generator"

local order = {}

order.MOST_SAMPLES = 2 ^ 31 - 1 -- positions are i32

--- Raises unless there are samples for one step.
---@param count integer on all ranks together
---@param ranks integer
---@param batch_size integer
---@param accumulate integer
function order.expect_one_step(count, ranks, batch_size, accumulate)
  local taken = ranks * batch_size * accumulate
  if count >= taken then return end
  local format = "a step takes %d samples (%d ranks of batch_size %d%s), but the data has only %d"
  blame.raise(format, taken, ranks, batch_size, accumulate > 1 and ", accumulate " .. accumulate or "", count)
end

--- Returns a function that gives a slice of an epoch's order, as a view of an i32 vector on the CPU.
---@param count integer
---@param seed integer
---@param kind "shared"|"per_rank"
---@return fun(epoch: integer, first: integer, length: integer): ddprt.Tensor
function order.new(count, seed, kind)
  if count > order.MOST_SAMPLES then
    blame.raise("an epoch can have at most %d samples, but the data has %d", order.MOST_SAMPLES, count)
  end
  local shuffled, shuffled_for
  return function(epoch, first, length)
    if epoch ~= shuffled_for then
      local shuffler = generator.with_key(kind, generator.key_of(seed, "order", epoch))
      shuffled, shuffled_for = shuffler:sample(count, nil, { device = "cpu" }), epoch
    end
    return shuffled:narrow(1, first, length)
  end
end

--- The same for a data set. Token files may have more windows than memory could list, so each slice of their order is
--- computed by itself.
---@param set ddprt.Dataset
---@param seed integer
---@return fun(epoch: integer, first: integer, length: integer): ddprt.Tensor
function order.of(set, seed)
  local kind = set._is_own and "per_rank" or "shared"
  if not set._windows then return order.new(set.count, seed, kind) end
  return function(epoch, first, length)
    local shuffler = generator.with_key(kind, generator.key_of(seed, "order", epoch))
    return generator.permutation_slice(shuffler, set.count, first, length)
  end
end

return order
