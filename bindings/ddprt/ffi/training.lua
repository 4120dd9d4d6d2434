--- Buckets' memory, and the fused kernels of a training step. The callers have checked their arguments' types.
local device = require "ddprt.ffi.device"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"
local token_batches = require "ddprt.ffi.token_batches"

local C, try = library.C, library.try

local training = {}

--- The bucket of each parameter, counted from 1.
---@param parameters { shape: integer[] }[] in model order
---@param bucket_mb number
---@return integer[]
function training.assign_buckets(parameters, bucket_mb)
  local sizes, assigned, indexes = library.new("size_t[?]", #parameters), library.new("size_t[?]", #parameters), {}
  for index, parameter in ipairs(parameters) do
    sizes[index - 1] = tensor.count_of(parameter.shape)
  end
  C.ddprt_bucket_assign(assigned, sizes, #parameters, bucket_mb)
  for index = 1, #parameters do
    indexes[index] = library.integer(assigned[index - 1]) + 1
  end
  return indexes
end

---@class ddprt.BucketMemory
---@field buffer ddprt.Tensor all the gradients, flat
---@field weights ddprt.Tensor all the weights, flat
---@field gradients ddprt.Tensor[]
---@field parameters ddprt.Tensor[]

--- Zeroed gradients and weights for parameters of these shapes.
---@param shapes integer[][]
---@param on string? the device
---@return ddprt.BucketMemory
function training.new_bucket(shapes, on)
  local c_shapes, slot = library.new("ddprt_shape[?]", #shapes), library.new "ddprt_bucket *[1]"
  for index, shape in ipairs(shapes) do
    tensor.c_shape("a parameter", shape, nil, c_shapes[index - 1])
  end
  try("the model", C.ddprt_bucket_new(slot, device.open(on), c_shapes, #shapes))
  local memory = {
    buffer = tensor.make(nil, C.ddprt_bucket_gradient, slot[0], C.DDPRT_FLAT),
    weights = tensor.make(nil, C.ddprt_bucket_weight, slot[0], C.DDPRT_FLAT),
    gradients = {},
    parameters = {},
  }
  for index = 1, #shapes do
    memory.gradients[index] = tensor.make(nil, C.ddprt_bucket_gradient, slot[0], index - 1)
    memory.parameters[index] = tensor.make(nil, C.ddprt_bucket_weight, slot[0], index - 1)
  end
  C.ddprt_bucket_free(slot[0]) -- the views keep the memory
  return memory
end

--- The one check for inf and NaN. It multiplies the buffer by `scale` in the same pass, and if a value is then not
--- finite, zeroes all of them and raises the flag. It reads nothing if their writer saw them to be finite.
---@param buffer ddprt.Tensor
---@param flag ddprt.Tensor
---@param scale number?
function training.check_finite(buffer, flag, scale)
  scale = scale or 1
  if scale == 1 and C.ddprt_tensor_is_known_finite(buffer) then return end
  try(nil, C.ddprt_scale_and_check_finite(buffer, flag, scale))
end

--- The same, but the check may wait for the first use of the buffer or the flag, and share that operation's pass over
--- memory. `finish_deferred_check` makes it at the latest.
---@param buffer ddprt.Tensor
---@param flag ddprt.Tensor
---@param scale number
function training.defer_check_finite(buffer, flag, scale)
  if scale == 1 and C.ddprt_tensor_is_known_finite(buffer) then return end
  try(nil, C.ddprt_defer_check_finite(buffer, flag, scale))
end

---@type fun()
training.finish_deferred_check = C.ddprt_finish_deferred_check

---@type fun()
training.drop_deferred_divisions = C.ddprt_drop_deferred_divisions

--- Fills `total` with the joint norm of `norms`, and scales the buffer down if that is over `most`. It does not wait.
---@param buffer ddprt.Tensor
---@param total ddprt.Tensor
---@param norms ddprt.Tensor
---@param most number
function training.clip(buffer, total, norms, most)
  try("clip_norm", C.ddprt_clip(buffer, total, norms, most))
end

--- The label that the cross-entropy leaves out unless told another, as in PyTorch.
training.IGNORE_INDEX = -100

local loss_options = library.new "ddprt_cross_entropy_options"

--- For each sample: its loss, that loss's gradient, and whether its label has the largest logit. All three are 0 where
--- the label is ignored.
---@param logits ddprt.Tensor
---@param labels ddprt.Tensor
---@param options? { ignore_index: integer?, label_smoothing: number? }
---@return ddprt.Tensor losses
---@return ddprt.Tensor gradient
---@return ddprt.Tensor hits
---@return ddprt.Tensor counted one f32: how many labels are not ignored
function training.cross_entropy(logits, labels, options)
  local losses = tensor.empty(labels:numel(), "f32", logits:device())
  local gradient, hits = tensor.empty_like(logits, "f32"), tensor.empty_like(losses, "u8")
  local counted = tensor.empty({}, "f32", logits:device())
  loss_options.ignore_index = options and options.ignore_index or training.IGNORE_INDEX
  loss_options.label_smoothing = options and options.label_smoothing or 0
  local classes = logits:shape()[2]
  if classes and loss_options.ignore_index < classes then token_batches.expect_below(labels, classes) end
  try("cross_entropy", C.ddprt_cross_entropy(losses, gradient, hits, counted, logits, labels, loss_options))
  return losses, gradient, hits, counted
end

return training
