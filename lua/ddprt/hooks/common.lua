--- What the compressing hooks share.
local check = require "ddprt.base.check"

local common = {}

---@type ddprt.Option
common.ERROR_FEEDBACK = { kind = check.boolean, default = true, help = "add what was dropped to the next gradient" }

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
