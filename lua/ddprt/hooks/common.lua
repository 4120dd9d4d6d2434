--- What the compressing hooks share.
local check = require "ddprt.ffi.check"
local values = require "ddprt.ffi.values"

local common = {}

---@type ddprt.Option
common.ERROR_FEEDBACK = { kind = check.boolean, default = true, help = "add what was dropped to the next gradient" }

--- `state.residual`. It starts again from zero if it no longer fits the buffer, whose values are then other ones.
---@param bucket ddprt.Bucket
---@param state table
---@return ddprt.Tensor
function common.residual(bucket, state)
  local buffer = bucket:buffer()
  if not state.residual or state.residual:numel() ~= buffer:numel() then
    state.residual = values.zeros_like(buffer, { dtype = "f32" })
  end
  return state.residual
end

--- Gives payloads' memory back now, so that the next round finds it in cache and the collector need not run.
---@param ... ddprt.Tensor[]
function common.close(...)
  for _, list in ipairs { ... } do
    for _, t in ipairs(list) do
      t:close()
    end
  end
end

return common
