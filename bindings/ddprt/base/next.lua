--- A `next` that LuaJIT never compiles. Debian 12's compiler can end a hot loop over the standard one early, with no
--- error. In any call, even a test for an empty table, it can also cut an entry's address to 32 bits and crash
--- (LuaJIT's issue 829). spec/pairs_spec.lua shows the first, and checks that training compiles no such call.
local blame = require "ddprt.base.blame"

local standard = _G.next

---@generic K, V
---@param map table<K, V>
---@param key K?
---@return K?, V?
local function interpreted(map, key)
  if type(map) ~= "table" then blame.raise("next needs a table, not %s", map == nil and "nil" or "a " .. type(map)) end
  return standard(map, key)
end
jit.off(interpreted)

--- `standard` is quicker, and is only for functions that are under `jit.off`.
return { interpreted = interpreted, standard = standard }
