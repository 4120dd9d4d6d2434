--- Child commands, and the bytes of TensorBoard's records.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"

local C = library.C

local experiments = {}

local TAIL_BYTES, FRAME_BYTES = 16384, 16

--- While this is on, Ctrl-C and its kin go to the child, and this process lives on.
---@param on boolean
function experiments.take_signals(on)
  C.ddprt_child_take_signals(on)
end

--- The last signal so taken.
---@return integer?
function experiments.signal()
  local number = C.ddprt_child_signal()
  return number ~= 0 and number or nil
end

--- Runs a program, with no shell. All that it prints goes to our stderr.
---@param command string[]
---@return integer exit_code
---@return string tail the end of what it printed
function experiments.run(command)
  local code, tail = library.new "int[1]", library.new("char[?]", TAIL_BYTES)
  library.try(nil, C.ddprt_child_run(code, tail, TAIL_BYTES, library.argv(command)))
  return code[0], ffi.string(tail)
end

local f32, f64 = library.new "float[1]", library.new "double[1]"

---@param number number
---@return string
function experiments.f32_bytes(number)
  f32[0] = number
  return ffi.string(f32, 4)
end

---@param number number
---@return string
function experiments.f64_bytes(number)
  f64[0] = number
  return ffi.string(f64, 8)
end

--- `data` as a TFRecord.
---@param data string
---@return string
function experiments.record(data)
  local record = library.new("char[?]", #data + FRAME_BYTES)
  C.ddprt_tfrecord_frame(record, data, #data)
  return ffi.string(record, #data + FRAME_BYTES)
end

return experiments
