--- `pairs`, with every step taken in LuaJIT's interpreter: see next.lua.
local blame = require "ddprt.base.blame"
local next = require "ddprt.base.next"

local standard_pairs = _G.pairs

---@generic K, V
---@param map table<K, V>
---@return fun(map: table<K, V>, key: K?): K, V
---@return table<K, V>
---@return K?
return function(map)
  local is_iterable, step, state, first = pcall(standard_pairs, map) -- cdata may have __pairs
  if not is_iterable then blame.raise("pairs needs a table, not %s", map == nil and "nil" or "a " .. type(map)) end
  return step == next.standard and next.interpreted or step, state, first
end
