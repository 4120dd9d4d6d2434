--- What the methods that run built-in optimizers share: the options that they pass on to those.
local ddprt = require "ddprt"
local check = ddprt.check

local inner = {}

inner.LR = {
  kind = check.either(check.not_negative, check.callable),
  help = "the learning rate, or a schedule; by default the job's",
}
inner.ADAMW = { kind = check.table, help = "AdamW's options" }

--- Makes an optimizer with the options that a user has given for it, and the method's for those left out.
---@param constructor ddprt.Constructor
---@param given table?
---@param defaults table
---@return ddprt.Optimizer
function inner.make(constructor, given, defaults)
  local chosen, options = constructor(given).options, {}
  for name in ddprt.pairs(constructor.options) do
    options[name] = defaults[name]
    if given and given[name] ~= nil then options[name] = chosen[name] end
  end
  return constructor(options)
end

return inner
