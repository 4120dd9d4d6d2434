--- The fused passes of policies that send changes since an anchor. Under a mask, a change holds only the
--- active scalars.
local check = require "ddprt.base.check"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local changes = {}

local TENSOR = { kind = tensor.kind }
local PACK, APPLY = { mask = TENSOR, scratch = TENSOR }, { mask = TENSOR }
local CHECK =
  { ema = { kind = check.under_one, default = 0.95 }, threshold = { kind = check.not_negative, default = 0.1 } }

--- A vector of weights - anchor. It is new, or else the start of `scratch`.
---@param weights ddprt.Tensor
---@param anchor ddprt.Tensor
---@param options? { mask: ddprt.Tensor?, scratch: ddprt.Tensor? }
---@return ddprt.Tensor change
function changes.pack_change(weights, anchor, options)
  check.value("pack_change: the weights", weights, tensor.kind)
  check.value("pack_change: the anchor", anchor, tensor.kind)
  local chosen = check.options("pack_change", options, PACK)
  local count = chosen.mask and chosen.mask:norm(0) or weights:numel()
  local change = chosen.scratch and chosen.scratch:view(-1):narrow(1, 0, count)
    or tensor.empty(count, "f32", weights:device())
  try("pack_change", C.ddprt_pack_change(change, weights, anchor, chosen.mask))
  return change
end

--- Adds the change to the anchor, and sets the weights to that.
---@param weights ddprt.Tensor
---@param anchor ddprt.Tensor
---@param change ddprt.Tensor
---@param options? { mask: ddprt.Tensor? }
function changes.apply_change(weights, anchor, change, options)
  check.value("apply_change: the weights", weights, tensor.kind)
  check.value("apply_change: the anchor", anchor, tensor.kind)
  check.value("apply_change: the change", change, tensor.kind)
  try("apply_change", C.ddprt_apply_change(weights, anchor, change, check.options("apply_change", options, APPLY).mask))
end

--- One check of Adaptive Parameter Freezing. It updates `active`, and the three tensors that it keeps in `history`.
---@param active ddprt.Tensor
---@param history table empty at first
---@param change ddprt.Tensor of the scalars that were active
---@param options? { ema: number?, threshold: number? }
function changes.check_stability(active, history, change, options)
  check.value("check_stability: the mask", active, tensor.kind)
  check.value("check_stability: the history", history, check.table)
  check.value("check_stability: the change", change, tensor.kind)
  local chosen = check.options("check_stability", options, CHECK)
  local function kept(name, dtype)
    history[name] = history[name] or tensor.empty_like(active, dtype):fill(0)
    return check.value("check_stability: history." .. name, history[name], tensor.kind)
  end
  local mean, magnitude, counters = kept("mean", "f32"), kept("magnitude", "f32"), kept("counters", "i32")
  local status = C.ddprt_check_stability(active, mean, magnitude, counters, change, chosen.ema, chosen.threshold)
  try("check_stability", status)
end

--- A 48-bit hash of which of a mask's elements are true.
---@param mask ddprt.Tensor
---@return integer
function changes.digest(mask)
  local digest = tensor.empty({}, "i64", mask:device())
  try("the mask", C.ddprt_digest_mask(digest, mask))
  local pointer, copy = tensor.read(digest, "i64")
  local number = library.integer(bit.rshift(pointer[0], 16))
  copy:close()
  return number
end

return changes
