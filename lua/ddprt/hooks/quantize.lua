--- Rounds each block of values to evenly spaced levels between its minimum and its maximum.
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local codecs = require "ddprt.ffi.codecs"
local common = require "ddprt.hooks.common"
local compress = require "ddprt.compress"
local generator = require "ddprt.ffi.generator"

--- Gathers and decodes the payloads, in pieces of whole blocks where all ranks' together would outgrow the bucket.
---@param bucket ddprt.Bucket
---@param payload ddprt.Tensor
---@param format { bits: integer, block: integer }
local function average(bucket, payload, format)
  local buffer, comm = bucket:buffer(), bucket:comm()
  local count, words = buffer:numel(), payload:numel()
  if count == 0 then return end
  local pieces = math.ceil(comm.size * words / math.max(count - words, count / 2))
  local blocks = math.ceil(count / format.block)
  local piece_blocks, block_words = math.ceil(blocks / pieces), 2 + math.ceil(format.block * format.bits / 32)
  for block = 0, blocks - 1, piece_blocks do
    local first, first_word = block * format.block, block * block_words
    local piece = payload:narrow(1, first_word, math.min(piece_blocks * block_words, words - first_word))
    local gathered = comm:allgather(piece, { equal = true })
    local decoded = buffer:narrow(1, first, math.min(piece_blocks * format.block, count - first))
    compress.quantize_decode(decoded, gathered, format)
    common.close({ piece, decoded }, gathered)
  end
end

---@type fun(options?: { bits: 2|4|8|nil, block: integer?, stochastic: boolean? }): ddprt.Hook
return declare.hook {
  name = "quantize",
  help = "2, 4 or 8 bits a value, with a minimum and a maximum for each block",
  options = {
    bits = codecs.QUANTIZED.bits,
    block = codecs.QUANTIZED.block,
    stochastic = { kind = check.boolean, default = false, help = "round at random, without bias" },
  },
  make = function(options)
    local format = { bits = options.bits, block = options.block }
    return function(bucket, state)
      if options.stochastic then state.generator = state.generator or generator.new "per_rank" end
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
