--- `pairs`, with every step taken in LuaJIT's interpreter. The compiler in Debian 12's LuaJIT can end a hot loop over
--- the standard `pairs` early, with no error; spec/pairs_spec.lua shows it. It can also cut an entry's address to 32
--- bits, and crash (LuaJIT's issue 829). `for key in next, map` has the same faults.
local blame = require "ddprt.base.blame"

local standard_pairs = _G.pairs

local function interpreted_next(map, key)
  return next(map, key)
end
jit.off(interpreted_next)

---@generic K, V
---@param map table<K, V>
---@return fun(map: table<K, V>, key: K?): K, V
---@return table<K, V>
---@return K?
return function(map)
  local is_iterable, step, state, first = pcall(standard_pairs, map) -- cdata may have __pairs
  if not is_iterable then blame.raise("pairs needs a table, not %s", map == nil and "nil" or "a " .. type(map)) end
  return step == next and interpreted_next or step, state, first
end
