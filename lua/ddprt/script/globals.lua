--- Users' global variables. A hook that assigns one which the script has not declared most often lacks a `local`:
--- its buckets would share the value, and one named `error` or `type` would replace Lua's own.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local task = require "ddprt.ffi.task"

local globals = {}

local UNDECLARED = "%s is assigned as a global, which the script has not declared: put `local` before it, or keep it "
  .. "in `state` if it is to last from step to step"

--- The names that have been assigned outside hooks, policies and optimizers, even if to nil.
---@type table<any, boolean>
local declared = {}

--- A `__newindex` for any table that stands for the globals.
---@param name any
---@param value any
function globals.assign(_, name, value)
  if not declared[name] then
    local assigner = debug.getinfo(2, "S")
    -- The top level of a module declares its globals, even when a hook is the first to require it.
    if task.current.activity and assigner.what == "Lua" then blame.raise(UNDECLARED, check.show(name)) end
    declared[name] = not blame.is_ours(assigner.source) or nil
  end
  -- A script may guard `_G` too. This is a tail call, since such a guard looks at who called it.
  local guard = rawget(_G, name) == nil and rawget(debug.getmetatable(_G) or {}, "__newindex")
  if type(guard) == "function" and guard ~= globals.assign then return guard(_G, name, value) end
  rawset(_G, name, value)
end

--- The environment of users' files. It stays empty, so that it also sees assignments to names that `_G` has.
globals.environment = setmetatable({}, { __index = _G, __newindex = globals.assign })

--- The sorted names of users' globals, whose values are in `_G`.
---@return string[]
function globals.names()
  return check.sorted_keys(declared)
end

return globals
