--- Scaled signs with error feedback (Karimireddy et al., 2019), with a scale for each parameter.
local declare = require "ddprt.declare"
local common = require "ddprt.hooks.common"
local compress = require "ddprt.compress"

---@param bucket ddprt.Bucket
---@param residual ddprt.Tensor?
local function reduce(bucket, residual)
  local buffer, counts = bucket:buffer(), {}
  for index, gradient in ipairs(bucket:gradients()) do
    counts[index] = gradient:numel()
  end
  local payload = compress.sign_encode(buffer, { counts = counts, residual = residual })
  bucket:sent(function()
    return compress.sign_decode(buffer, { payload }, { counts = counts })
  end)
  local payloads = bucket:comm():allgather(payload, { equal = true })
  compress.sign_decode(buffer, payloads, { counts = counts })
  common.close({ payload }, payloads)
end

---@type fun(options?: { error_feedback: boolean? }): ddprt.Hook
return declare.hook {
  name = "sign",
  help = "one bit a value and one scale a parameter, with error feedback",
  options = { error_feedback = common.ERROR_FEEDBACK },
  make = function(options)
    local function hook(bucket)
      reduce(bucket, options.error_feedback and bucket:residual() or nil)
    end
    return hook
  end,
}
