--- What a host needs to know of an optimizer, and of those that it wraps.
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"
local reflection = require "ddprt.script.reflection"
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

--- Whether it may run in a step that turns out to be skipped.
---@param optimizer ddprt.Optimizer
---@return boolean
function optimizers.is_guarded(optimizer)
  return (declare.made(optimizer) or {}).guarded == true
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

--- The declared ones' names, and how they wrap each other: what must stay for the optimizer's state to fit.
---@param optimizer ddprt.Optimizer
---@param name_other fun(optimizer: ddprt.Optimizer): string for a user's function
---@return string
function optimizers.form(optimizer, name_other)
  local made = declare.made(reflection.stands_for[optimizer] or optimizer)
  if not made then return name_other(optimizer) end
  local inner = {}
  for index, wrapped in ipairs(made.wraps or {}) do
    inner[index] = optimizers.form(wrapped, name_other)
  end
  local text = made.name .. (made.options.sharded and "{sharded=true}" or "")
  return inner[1] and ("%s(%s)"):format(text, table.concat(inner, ", ")) or text
end

--- Raises if the optimizer does not fit the model. A host calls it before the first step.
---@param optimizer ddprt.Optimizer?
---@param parameters table[] with `name` and `shape`, in model order
function optimizers.check(optimizer, parameters)
  for _, made in ipairs(optimizers.all(optimizer)) do
    if made.options.no_decay then selector.expect_matches("no_decay", made.options.no_decay, parameters) end
    made.parameters, made.layout = parameters, made.check_parameters and made.check_parameters(parameters)
  end
end

--- Checks `new` against the model that `old` was checked against, and raises unless it can take over `old`'s state.
---@param old ddprt.Optimizer
---@param new ddprt.Optimizer of the same form
function optimizers.check_successor(old, new)
  local before = optimizers.all(reflection.stands_for[old] or old)
  if not (before[1] and before[1].parameters) then return end
  optimizers.check(new, before[1].parameters)
  for index, made in ipairs(optimizers.all(new)) do
    if made.layout ~= before[index].layout then
      blame.raise("%s lays out its state anew: start a new run", made.name)
    end
  end
end

return optimizers
