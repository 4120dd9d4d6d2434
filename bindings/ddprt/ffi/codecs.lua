--- The fused codecs. An encoder makes a new payload; a decoder fills a buffer with the mean of a list of payloads.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local generator = require "ddprt.ffi.generator"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local codecs = {}

local RESIDUAL, COUNTS = { kind = tensor.kind }, { kind = check.table }
local TENSORS = check.kind("a list of tensors", function(list)
  if type(list) ~= "table" then return false end
  for index = 1, #list do
    if not tensor.is(list[index]) then return false end
  end
  return #list > 0
end)

--- The array does not keep the tensors alive, so the caller must hold `list` while C runs.
---@param what string
---@param list ddprt.Tensor[]
---@return any
local function c_tensors(what, list)
  local array = library.new("const ddprt_tensor *[?]", #check.value(what, list, TENSORS))
  check.only_list(what:match "^[%w_]+", what:match ": (.*)$", list)
  for index = 1, #list do
    array[index - 1] = list[index]
  end
  return array
end

local TOPK = { residual = RESIDUAL }
local positions_slot = library.new "ddprt_tensor *[1]"

--- The k largest in magnitude of buffer + residual, in order of position. The residual keeps the others.
---@param buffer ddprt.Tensor
---@param k integer
---@param options? { residual: ddprt.Tensor? }
---@return ddprt.Tensor values f32
---@return ddprt.Tensor positions i32
function codecs.topk_encode(buffer, k, options)
  check.value("topk_encode: the buffer", buffer, tensor.kind)
  check.value("topk_encode: k", k, check.whole)
  local residual = check.options("topk_encode", options, TOPK).residual
  local values = tensor.make("topk_encode", C.ddprt_topk_encode, positions_slot, residual, buffer, k)
  return values, tensor.adopt(positions_slot[0])
end

--- Each sender's positions ascend. Senders may differ in how many they have.
---@param buffer ddprt.Tensor
---@param values ddprt.Tensor[]
---@param positions ddprt.Tensor[]
---@return ddprt.Tensor buffer
function codecs.topk_decode(buffer, values, positions)
  check.value("topk_decode: the buffer", buffer, tensor.kind)
  local c_values = c_tensors("topk_decode: the values", values)
  local c_positions = c_tensors("topk_decode: the positions", positions)
  if #values ~= #positions then
    blame.raise("topk_decode: there are %d tensors of values, but %d of positions", #values, #positions)
  end
  try("topk_decode", C.ddprt_topk_decode(buffer, c_values, c_positions, #values))
  return buffer
end

---@param what string
---@param buffer ddprt.Tensor
---@param counts integer[]?
---@return any array
---@return integer length
local function c_counts(what, buffer, counts)
  check.value(what .. ": the buffer", buffer, tensor.kind)
  counts = counts or { buffer:numel() }
  check.only_list(what, "the counts", counts)
  local array, each = library.new("size_t[?]", #counts), what .. ": each count"
  for index = 1, #counts do
    array[index - 1] = check.value(each, counts[index], check.whole)
  end
  return array, #counts
end

local SIGN_ENCODE, SIGN_DECODE = { counts = COUNTS, residual = RESIDUAL }, { counts = COUNTS }

--- The signs of buffer + residual, and a scale for each part. The residual keeps what they miss.
---@param buffer ddprt.Tensor
---@param options? { counts: integer[]?, residual: ddprt.Tensor? }
---@return ddprt.Tensor payload
function codecs.sign_encode(buffer, options)
  local chosen = check.options("sign_encode", options, SIGN_ENCODE)
  local counts, length = c_counts("sign_encode", buffer, chosen.counts)
  return tensor.make("sign_encode", C.ddprt_sign_encode, chosen.residual, buffer, counts, length)
end

---@param buffer ddprt.Tensor
---@param payloads ddprt.Tensor[]
---@param options? { counts: integer[]? }
---@return ddprt.Tensor buffer
function codecs.sign_decode(buffer, payloads, options)
  local counts, length = c_counts("sign_decode", buffer, check.options("sign_decode", options, SIGN_DECODE).counts)
  local array = c_tensors("sign_decode: the payloads", payloads)
  try("sign_decode", C.ddprt_sign_decode(buffer, array, #payloads, counts, length))
  return buffer
end

local BITS = check.kind("2, 4 or 8", function(bits)
  return bits == 2 or bits == 4 or bits == 8
end)
local FORMAT = { bits = { kind = BITS, default = 8 }, block = { kind = check.whole_between(1, 2 ^ 24), default = 512 } }
local QUANTIZE = { bits = FORMAT.bits, block = FORMAT.block, generator = { kind = generator.kind } }

--- The length of the payload for `count` values.
---@param count integer
---@param options? { bits: integer?, block: integer? }
---@return integer
function codecs.quantize_size(count, options)
  check.value("quantize_size: the count", count, check.whole)
  local chosen = check.options("quantize_size", options, FORMAT)
  return library.integer(C.ddprt_quantize_size(count, library.new("ddprt_quantizer", chosen.bits, chosen.block)))
end

--- Rounds each value to the nearest of its block's levels; with a generator, at random to one of the two nearest.
---@param buffer ddprt.Tensor
---@param options? { bits: integer?, block: integer?, generator: ddprt.Generator? }
---@return ddprt.Tensor payload
function codecs.quantize_encode(buffer, options)
  check.value("quantize_encode: the buffer", buffer, tensor.kind)
  local chosen = check.options("quantize_encode", options, QUANTIZE)
  local function encode(key, draw)
    local quantizer = library.new("ddprt_quantizer", chosen.bits, chosen.block, chosen.generator ~= nil, key, draw)
    return tensor.make("quantize_encode", C.ddprt_quantize_encode, buffer, quantizer)
  end
  return chosen.generator and generator.draw_with(chosen.generator, encode) or encode(0, 0)
end

---@param buffer ddprt.Tensor
---@param payloads ddprt.Tensor[]
---@param options? { bits: integer?, block: integer? }
---@return ddprt.Tensor buffer
function codecs.quantize_decode(buffer, payloads, options)
  check.value("quantize_decode: the buffer", buffer, tensor.kind)
  local chosen = check.options("quantize_decode", options, FORMAT)
  local quantizer = library.new("ddprt_quantizer", chosen.bits, chosen.block)
  local array = c_tensors("quantize_decode: the payloads", payloads)
  try("quantize_decode", C.ddprt_quantize_decode(buffer, array, #payloads, quantizer))
  return buffer
end

return codecs
