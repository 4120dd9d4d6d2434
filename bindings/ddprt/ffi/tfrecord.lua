--- The bytes of TensorBoard's records.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"

local C = library.C

local tfrecord = {}

local FRAME_BYTES = 16

---@param number number
---@return string
function tfrecord.f32_bytes(number)
  return ffi.string(library.new("float[1]", number), 4)
end

---@param number number
---@return string
function tfrecord.f64_bytes(number)
  return ffi.string(library.new("double[1]", number), 8)
end

--- `data` as a TFRecord.
---@param data string
---@return string
function tfrecord.frame(data)
  local record = library.new("char[?]", #data + FRAME_BYTES)
  C.ddprt_tfrecord_frame(record, data, #data)
  return ffi.string(record, #data + FRAME_BYTES)
end

return tfrecord
