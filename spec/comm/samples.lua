--- Each rank's test data, and the comparison with an answer worked out in Lua. It runs on the ranks.
local ddprt = require "ddprt"

local samples = {}

local rank_count = ddprt.world().size

samples.DTYPES = { "f32", "f16", "bf16", "i32", "i64", "u8" }

--- From -1 to 2, or for u8 from 0 to 3, so that five ranks' sum and product are exact in every dtype. It has no short
--- period, so a slice in the wrong place shows.
function samples.value(rank, position, dtype)
  local mixed = math.floor((position + 1) * (rank + 3) * 0.6180339887 % 1 * 4)
  return dtype == "u8" and mixed or mixed - 1
end

local function on_host(count, value_at)
  local made = ddprt.zeros({ count }, { device = "cpu" })
  local values = made:pointer()
  for position = 0, count - 1 do
    values[position] = value_at(position)
  end
  return made
end

local device = ddprt.zeros({ 0 }):device()

function samples.of(rank, count, dtype)
  local made = on_host(count, function(position)
    return samples.value(rank, position, dtype)
  end)
  return made:to(dtype):to(device)
end

local COMBINE = { min = math.min, max = math.max }
function COMBINE.sum(a, b)
  return a + b
end
function COMBINE.product(a, b)
  return a * b
end
COMBINE.mean = COMBINE.sum

function samples.reduced(op, position, dtype)
  local result, combine = samples.value(0, position, dtype), COMBINE[op]
  for rank = 1, rank_count - 1 do
    result = combine(result, samples.value(rank, position, dtype))
  end
  return op == "mean" and result / rank_count or result
end

--- Raises unless `actual` has `count` elements, each exactly `value_at(position)` rounded to its dtype.
function samples.expect(what, actual, count, value_at)
  if actual:numel() ~= count then error(("%s: %d elements, not %d"):format(what, actual:numel(), count), 2) end
  local got, wanted = actual:to("cpu"):to "f32", on_host(count, value_at):to(actual:dtype()):to "f32"
  local got_values, wanted_values = got:pointer(), wanted:pointer()
  for position = 0, count - 1 do
    if got_values[position] ~= wanted_values[position] then
      local format = "%s of %d %s: element %d is %s, not %.9g"
      error(format:format(what, count, actual:dtype(), position, got_values[position], wanted_values[position]), 2)
    end
  end
  got:close()
  wanted:close()
end

--- That `actual` is `count` of a rank's samples, from `offset` on.
function samples.expect_of(what, actual, rank, count, offset)
  local dtype = actual:dtype()
  samples.expect(what, actual, count, function(position)
    return samples.value(rank, position + (offset or 0), dtype)
  end)
end

--- That `actual` is `count` elements of the reduction of all ranks' samples, from `offset` on.
function samples.expect_reduced(op, actual, count, offset)
  local dtype = actual:dtype()
  samples.expect(op, actual, count, function(position)
    return samples.reduced(op, position + (offset or 0), dtype)
  end)
end

return samples
