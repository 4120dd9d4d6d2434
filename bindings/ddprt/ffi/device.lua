--- Devices, by name.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"

local C, try = library.C, library.try

local device = {}

device.kind = check.one_of { "cpu", "cuda" }

--- Where new tensors go.
device.default = "cpu"

--- Why a host does not let this job open a device.
---@type table<string, string?>
device.refusals = {}

---@type table<string, ffi.cdata*>
local handles = {}
local slot = library.new "ddprt_device *[1]"

---@param name string?
---@return ffi.cdata*
function device.open(name)
  name = name or device.default
  if not handles[name] then
    if device.refusals[name] then blame.raise(device.refusals[name]) end
    try(nil, C.ddprt_device_open(slot, name))
    handles[name] = slot[0]
  end
  return handles[name]
end

--- Sends the default device's work to one of the hooks' streams, or back to the one that backward uses.
---@param which integer? from 1
function device.use_hook_stream(which)
  C.ddprt_device_use_stream(device.open(), which and C.DDPRT_STREAM_HOOKS + which - 1 or C.DDPRT_STREAM_COMPUTE)
end

function device.order_hooks_after_compute()
  try(nil, C.ddprt_device_order(device.open(), C.DDPRT_STREAM_HOOKS, C.DDPRT_STREAM_COMPUTE))
end

function device.order_compute_after_hooks()
  try(nil, C.ddprt_device_order(device.open(), C.DDPRT_STREAM_COMPUTE, C.DDPRT_STREAM_HOOKS))
end

local PRECISIONS = { f32 = C.DDPRT_F32, bf16 = C.DDPRT_BF16, fp16 = C.DDPRT_F16 }

---@alias ddprt.Precision "f32"|"bf16"|"fp16"

--- Sets the precision of products on the current stream, and returns what it was.
---@param name ddprt.Precision
---@return ddprt.Precision
function device.swap_precision(name)
  local before = C.ddprt_device_swap_precision(device.open(), PRECISIONS[name])
  return before == C.DDPRT_F32 and "f32" or before == C.DDPRT_BF16 and "bf16" or "fp16"
end

function device.synchronize()
  try(nil, C.ddprt_device_synchronize(device.open()))
end

---@type fun(handle: ffi.cdata*): boolean
device.is_current_stream_idle = C.ddprt_device_is_current_stream_idle

---@return string
function device.cpu_path()
  device.open "cpu"
  return ffi.string(C.ddprt_cpu_path())
end

---@return string[]
function device.cpu_paths()
  local names = {}
  while C.ddprt_cpu_available_path(#names) ~= nil do
    names[#names + 1] = ffi.string(C.ddprt_cpu_available_path(#names))
  end
  return names
end

---@type fun(): integer
device.threads = C.ddprt_cpu_threads

---@param threads integer
function device.set_threads(threads)
  try("--threads", C.ddprt_cpu_set_threads(math.min(threads, 2 ^ 31 - 1)))
end

return device
