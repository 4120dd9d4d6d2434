--- What a checkpoint holds of a module. Its functions and settings are code, which the script makes again.
local check = require "ddprt.base.check"
local module = require "ddprt.nn.module"
local sharded = require "ddprt.sharded"
local value = require "ddprt.nn.value"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local modules = { is = module.kind.test }

--- The parameters, buffers and sharded tensors, by their names in the model.
---@param model ddprt.Module
---@return table<string, ddprt.Tensor|ddprt.Sharded>
function modules.tensors_of(model)
  local tensors, seen = {}, {}
  for _, list in ipairs { module.parameters(model), module.buffers(model) } do
    for _, named in ipairs(list) do
      tensors[named.name] = value.data(named.value)
    end
  end
  local function visit(fields, prefix)
    seen[fields] = true
    for _, key in ipairs(check.sorted_keys(fields)) do
      local field, name = rawget(fields, key), prefix .. tostring(type(key) == "number" and key - 1 or key)
      if sharded.is(field) then
        if tensors[name] then error(("two tensors of a model are both named '%s'"):format(name), 0) end
        tensors[name] = field
      elseif type(field) == "table" and not seen[field] and not value.is(field) then
        visit(field, name .. ".")
      end
    end
  end
  visit(model, "")
  return tensors
end

--- Keeps a trainer with another seed from drawing the parameters again.
---@param model ddprt.Module
function modules.mark_loaded(model)
  for _, named in ipairs(module.parameters(model)) do
    value.mark_loaded(named.value)
  end
end

return modules
