--- The codec of block-scaled codes: a payload has a row for each block, of its scale and its packed codes.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local codes = require "ddprt.ffi.codes"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"
local tiles = require "ddprt.ffi.tiles"

local C = library.C

local scaled = {}

---@alias ddprt.ScaledFormat "int4"|"int8"|"mxfp8"|"mxfp4"

local CODES = { int4 = "int4", int8 = "int8", mxfp8 = "e4m3", mxfp4 = "e2m1" }
local DECODE = {
  format = { kind = check.one_of { "int4", "int8", "mxfp8", "mxfp4" }, default = "int4" },
  block = { kind = check.whole_between(1, 2 ^ 24), default = 32 },
}
local ENCODE =
  { format = DECODE.format, block = DECODE.block, rows = { kind = check.whole }, residual = { kind = tensor.kind } }

--- Encodes buffer + residual, and leaves in the residual what the codes miss. `rows` pads with blocks of zeros.
---@param buffer ddprt.Tensor
---@param options? { format: ddprt.ScaledFormat?, block: integer?, rows: integer?, residual: ddprt.Tensor? }
---@return ddprt.Tensor payload
function scaled.encode(buffer, options)
  check.value("scaled_encode: the buffer", buffer, tensor.kind)
  local chosen = check.options("scaled_encode", options, ENCODE)
  local format, rows = codes.FORMATS[CODES[chosen.format]], chosen.rows or math.ceil(buffer:numel() / chosen.block)
  return tensor.make("scaled_encode", C.ddprt_scaled_encode, chosen.residual, buffer, format, chosen.block, rows)
end

local PAYLOADS = check.either(tensor.kind, check.table)

--- A new tensor of a list's payloads, one after another in its first dimension.
---@param list ddprt.Tensor[]
---@return ddprt.Tensor
local function stack(list)
  check.only_list("scaled_decode", "the payloads", list)
  local shape = check.value("scaled_decode: the first payload", list[1], tensor.kind):shape()
  for index = 2, #list do
    local own = check.value("scaled_decode: each payload", list[index], tensor.kind):shape()
    if tensor.show_shape(own) ~= tensor.show_shape(shape) then
      local format = "scaled_decode: payload %d has shape %s, but the first has %s"
      blame.raise(format, index, tensor.show_shape(own), tensor.show_shape(shape))
    end
  end
  return tiles.cat(list):view { #list, unpack(shape) }
end

--- Fills the buffer with the mean of the payloads.
---@param buffer ddprt.Tensor
---@param payloads ddprt.Tensor|ddprt.Tensor[] one, a list, or a tensor with one for each index of its first dimension
---@param options? { format: ddprt.ScaledFormat?, block: integer? }
---@return ddprt.Tensor buffer
function scaled.decode(buffer, payloads, options)
  check.value("scaled_decode: the buffer", buffer, tensor.kind)
  check.value("scaled_decode: the payloads", payloads, PAYLOADS)
  local chosen = check.options("scaled_decode", options, DECODE)
  local all, format = tensor.is(payloads) and payloads or stack(payloads), codes.FORMATS[CODES[chosen.format]]
  library.try("scaled_decode", C.ddprt_scaled_decode(buffer, all, format, chosen.block))
  return buffer
end

return scaled
