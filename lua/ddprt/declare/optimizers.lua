--- What a host needs to know of an optimizer, and of those that it wraps.
local declare = require "ddprt.declare"
local selector = require "ddprt.declare.selector"

local optimizers = {}

--- The declared ones among an optimizer and all that it wraps, outermost first.
---@param optimizer ddprt.Optimizer?
---@param found ddprt.Made[]?
---@return ddprt.Made[]
function optimizers.all(optimizer, found)
  local made = declare.made(optimizer)
  found = found or {}
  found[#found + 1] = made
  for _, inner in ipairs(made and made.wraps or {}) do
    optimizers.all(inner, found)
  end
  return found
end

--- The one whose `lr` is the job's.
---@param optimizer ddprt.Optimizer?
---@return ddprt.Made?
function optimizers.main(optimizer)
  local made = declare.made(optimizer)
  if not (made and made.wraps) or made.options.lr then return made end
  return optimizers.main(made.wraps[#made.wraps])
end

--- The value of an option in the first of them that has it set.
---@param optimizer ddprt.Optimizer?
---@param name string
---@return any
function optimizers.option(optimizer, name)
  for _, made in ipairs(optimizers.all(optimizer)) do
    if made.options[name] and made.options[name] ~= 0 then return made.options[name] end
  end
end

--- Raises if the optimizer does not fit the model. A host calls it before the first step.
---@param optimizer ddprt.Optimizer?
---@param parameters ddprt.NamedParameter[] in model order
function optimizers.check(optimizer, parameters)
  for _, made in ipairs(optimizers.all(optimizer)) do
    if made.options.no_decay then selector.expect_matches("no_decay", made.options.no_decay, parameters) end
    if made.check_parameters then made.check_parameters(parameters) end
  end
end

return optimizers
