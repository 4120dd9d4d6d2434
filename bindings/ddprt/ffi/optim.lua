--- The kernels of optimizers, and the precision of products. The callers have checked their arguments' types.
local collective = require "ddprt.ffi.collective"
local device = require "ddprt.ffi.device"
local flat = require "ddprt.ffi.flat"
local library = require "ddprt.ffi.library"

local C = library.C

local optim = {}

local PRECISIONS = { f32 = C.DDPRT_F32, bf16 = C.DDPRT_BF16, fp16 = C.DDPRT_F16 }

---@alias ddprt.Precision "f32"|"bf16"|"fp16"

--- Sets the precision of products on the current lane, and returns what it was.
---@param name ddprt.Precision
---@return ddprt.Precision
function optim.swap_precision(name)
  local before = C.ddprt_device_swap_precision(device.open(), PRECISIONS[name])
  return before == C.DDPRT_F32 and "f32" or before == C.DDPRT_BF16 and "bf16" or "fp16"
end

local adam = library.new "ddprt_adam"

---@param part ddprt.Part with the moments `mean` and `square`
---@param settings { beta1: number, beta2: number, eps: number, is_decoupled: boolean }
---@param decay number
---@param lr number
---@param step integer
function optim.adam(part, settings, decay, lr, step)
  adam.beta1, adam.beta2, adam.eps = settings.beta1, settings.beta2, settings.eps
  adam.is_decoupled, adam.weight_decay, adam.lr, adam.step = settings.is_decoupled, decay, lr, step
  library.try("adam", C.ddprt_adam_step(part.weights, part.mean, part.square, part.gradients, adam))
end

--- An all-gather straight into a bucket's weights.
---@param communicator ddprt.Comm
---@param weights ddprt.Tensor
---@param mine ddprt.Tensor
---@param shapes integer[][] of every rank's block
function optim.gather_weights(communicator, weights, mine, shapes)
  local what = "the sharded optimizer's allgather"
  collective.start(what, nil, "allgather", communicator._plain, weights, mine, (flat.counts_of(shapes))):wait()
end

--- Makes `handle` a view of `target`.
---@param handle ddprt.Tensor
---@param target ddprt.Tensor
function optim.redirect(handle, target)
  local view = target:view()
  C.ddprt_tensor_trade_places(handle, view)
  view:close()
end

return optim
