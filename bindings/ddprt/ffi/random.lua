--- The state of LuaJIT's own `math.random`: four 64-bit words at the start of the function's upvalue.
local ffi = require "ffi"

local random = {}

local NBYTES = 32
local _, words = debug.getupvalue(math.random, 1)

--- LuaJIT's own `math.randomseed`, which a script sees wrapped.
random.seed = math.randomseed

---@return string
function random.state()
  return ffi.string(ffi.cast("const char *", words), NBYTES)
end

---@param state string
function random.restore(state)
  assert(#state == NBYTES, "the state of math.random has the wrong size")
  ffi.copy(ffi.cast("char *", words), state, NBYTES)
end

return random
