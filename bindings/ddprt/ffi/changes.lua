--- The fused passes of policies that send changes since an anchor. Under a mask, a change holds only the
--- active scalars.
local check = require "ddprt.base.check"
local library = require "ddprt.ffi.library"
local streams = require "ddprt.ffi.streams"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local changes = {}

local TENSOR = { kind = tensor.kind }
local PACK, APPLY = { mask = TENSOR, scratch = TENSOR }, { mask = TENSOR }
local CHECK =
  { ema = { kind = check.under_one, default = 0.95 }, threshold = { kind = check.not_negative, default = 0.1 } }

---@param mask ddprt.Tensor
---@param with_count boolean
---@return { digest: integer, count: integer? }
local function read_mask(mask, with_count)
  local both = tensor.empty(2, "i64", mask:device())
  local digest, count = both:narrow(1, 0, 1), both:narrow(1, 1, 1)
  try("the mask", C.ddprt_digest_mask(digest, mask))
  if with_count then mask:norm(0, { out = count }) end
  local pointer, copy = tensor.read(both, "i64")
  local found =
    { digest = library.integer(bit.rshift(pointer[0], 16)), count = with_count and library.integer(pointer[1]) or nil }
  for _, each in ipairs { digest, count, both, copy } do
    each:close()
  end
  return found
end

--- On a GPU, a mask costs one wait each time that it has changed.
local survey, recall = streams.remembering(function(mask)
  return read_mask(mask, true)
end)

--- How many of a mask's elements are true.
---@param mask ddprt.Tensor
---@return integer
function changes.count(mask)
  return mask:device() ~= "cpu" and mask:dtype() == "u8" and survey(mask).count or mask:norm(0)
end

--- The same for any mask, which it does not go on to remember.
---@param mask ddprt.Tensor
---@return integer
function changes.count_once(mask)
  local known = recall(mask)
  return known and known.count or mask:norm(0)
end

--- A vector of weights - anchor. It is new, or else the start of `scratch`.
---@param weights ddprt.Tensor
---@param anchor ddprt.Tensor
---@param options? { mask: ddprt.Tensor?, scratch: ddprt.Tensor? }
---@return ddprt.Tensor change
function changes.pack_change(weights, anchor, options)
  check.value("pack_change: the weights", weights, tensor.kind)
  check.value("pack_change: the anchor", anchor, tensor.kind)
  local chosen = check.options("pack_change", options, PACK)
  local count = chosen.mask and changes.count(chosen.mask) or weights:numel()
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
---@return integer count of the scalars that are active now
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
  return changes.count(active)
end

--- A 48-bit hash of which of a mask's elements are true.
---@param mask ddprt.Tensor
---@return integer
function changes.digest(mask)
  return (mask:device() == "cpu" and read_mask(mask, false) or survey(mask)).digest
end

return changes
