--- Rounds each block of values to evenly spaced levels between its minimum and its maximum.
local ddprt = require "ddprt"
local check, compress = ddprt.check, ddprt.compress

--- Gathers and decodes the payloads. It works in pieces of whole blocks, so that scratch memory stays within a bucket.
---@param bucket ddprt.Bucket
---@param payload ddprt.Tensor
---@param format { bits: integer, block: integer }
local function average(bucket, payload, format)
  local buffer, comm = bucket:buffer(), bucket:comm()
  local count, words = buffer:numel(), payload:numel()
  if count == 0 then return end
  local pieces = math.ceil(comm.size * words / math.max(count - words, count / 2))
  local length = math.ceil(math.ceil(count / format.block) / pieces) * format.block
  local first_word = 0
  for first = 0, count - 1, length do
    local decoded = buffer:narrow(1, first, math.min(length, count - first))
    local piece = payload:narrow(1, first_word, compress.quantize_size(decoded:numel(), format))
    local gathered = comm:allgather(piece, { equal = true })
    compress.quantize_decode(decoded, gathered, format)
    first_word = first_word + piece:numel()
    decoded:close()
    piece:close()
    for _, part in ipairs(gathered) do
      part:close()
    end
  end
end

local BITS = check.kind("2, 4 or 8", function(bits)
  return bits == 2 or bits == 4 or bits == 8
end)
local BLOCK = check.number("a whole number from 1 to 16777216", function(block)
  return check.count.test(block) and block <= 2 ^ 24
end)

return ddprt.hook {
  name = "quantize",
  help = "2, 4 or 8 bits a value, with a minimum and a maximum for each block",
  options = {
    bits = { default = 8, kind = BITS, help = "for each value" },
    block = { default = 512, kind = BLOCK, help = "values that share a minimum and a maximum" },
    stochastic = { default = false, help = "round at random, without bias" },
  },
  make = function(options)
    local format = { bits = options.bits, block = options.block }
    return function(bucket, state)
      if options.stochastic then state.generator = state.generator or ddprt.generator "per_rank" end
      local buffer = bucket:buffer()
      local payload =
        compress.quantize_encode(buffer, { bits = options.bits, block = options.block, generator = state.generator })
      bucket:sent(function()
        return compress.quantize_decode(buffer, { payload }, format)
      end)
      average(bucket, payload, format)
      payload:close()
    end
  end,
}
