--- Mixed precision: products round their factors to 16 bits, and add in f32. The runtime does the rounding, in
--- `Tensor:matmul` and wherever a layer's C code stages an operand with `ddprt_operation_read_factor`.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local device = require "ddprt.ffi.device"

local precision = {}

precision.kind = check.one_of { "f32", "bf16", "fp16" }

--- Returns `action(...)`, whose products have this precision. Hooks that run meanwhile have a stream of their own, and
--- so keep f32.
---@generic T
---@param name ddprt.Precision
---@param action fun(...: any): T
---@param ... any
---@return T
function precision.with(name, action, ...)
  local outer = device.swap_precision(name)
  local ok, result = xpcall(action, blame.explain, ...)
  device.swap_precision(outer)
  if not ok then error(result, 0) end
  return result
end

return precision
