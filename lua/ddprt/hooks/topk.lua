--- Top-k sparsification (Aji and Heafield, 2017): each rank sends its largest entries, and their positions.
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local common = require "ddprt.hooks.common"
local compress = require "ddprt.compress"

local RATIO = check.finite("a number over 0, and at most 1", function(ratio)
  return ratio > 0 and ratio <= 1
end)

---@param bucket ddprt.Bucket
---@param ratio number
---@param residual ddprt.Tensor?
local function reduce(bucket, ratio, residual)
  local buffer, comm = bucket:buffer(), bucket:comm()
  local k = math.min(buffer:numel(), math.max(1, math.floor(ratio * buffer:numel())))
  local values, positions = compress.topk_encode(buffer, k, { residual = residual })
  bucket:sent(function()
    return compress.topk_decode(buffer, { values }, { positions })
  end)
  local gathering = comm:allgather(positions, { equal = true, async = true })
  local all_values, all_positions = comm:allgather(values, { equal = true }), gathering:wait()
  compress.topk_decode(buffer, all_values, all_positions)
  common.close({ values, positions }, all_values, all_positions)
end

---@type fun(options?: { ratio: number?, error_feedback: boolean? }): ddprt.Hook
return declare.hook {
  name = "topk",
  help = "the entries of the bucket that are largest in magnitude, with error feedback",
  options = {
    ratio = { kind = RATIO, default = 0.01, help = "the share of the entries to send" },
    error_feedback = common.ERROR_FEEDBACK,
  },
  make = function(options)
    local function hook(bucket)
      reduce(bucket, options.ratio, options.error_feedback and bucket:residual() or nil)
    end
    return hook
  end,
}
