--- The precision of matrix products, and views that follow a parameter. The callers have checked the arguments.
local device = require "ddprt.ffi.device"
local library = require "ddprt.ffi.library"

local C = library.C

local model = {}

local PRECISIONS = { f32 = C.DDPRT_F32, bf16 = C.DDPRT_BF16, fp16 = C.DDPRT_F16 }

---@alias ddprt.Precision "f32"|"bf16"|"fp16"

--- Sets the precision of products on the current stream, and returns what it was.
---@param name ddprt.Precision
---@return ddprt.Precision
function model.swap_precision(name)
  local before = C.ddprt_device_swap_precision(device.open(), PRECISIONS[name])
  return before == C.DDPRT_F32 and "f32" or before == C.DDPRT_BF16 and "bf16" or "fp16"
end

--- Makes `handle` a view of `target`.
---@param handle ddprt.Tensor
---@param target ddprt.Tensor
function model.redirect(handle, target)
  local view = target:view()
  C.ddprt_tensor_trade_places(handle, view)
  view:close()
end

return model
