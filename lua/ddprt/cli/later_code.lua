--- Looks through the functions of the user's that are still alive, for whether one could read `ddprt.args`.
local reflection = require "ddprt.script.reflection"
local settings = require "ddprt.settings"

local later_code = {}

--- Code that names one of these can get at `ddprt.args`, or at more code.
local WAYS_IN = { "args", "require", "dofile", "loadfile", "load", "loadstring" }

--- The sources of the functions that were there before any of the user's.
---@type table<string, boolean>
local is_library = {}

--- Every name and text in the user's functions that were ever found.
---@type table<string, boolean>
local was_named = {}

--- Finds all the functions that `roots` and the globals lead to.
---@param roots table
---@return function[]
---@return boolean holds_args whether something of the user's holds `ddprt.args`
local function walk(roots)
  local is_public = { [settings] = true, [require "ddprt"] = true }
  local found, unvisited, functions, holds_args = { [settings.args] = true }, {}, {}, false
  local function reach(value, holder)
    holds_args = holds_args or (rawequal(value, settings.args) and not is_public[holder])
    if (type(value) ~= "function" and type(value) ~= "table") or found[value] then return end
    found[value], unvisited[#unvisited + 1] = true, value
  end
  reach { roots, _G }
  while #unvisited > 0 do
    local holder = table.remove(unvisited)
    if type(holder) == "function" then
      functions[#functions + 1] = holder
      for index = 1, debug.getinfo(holder, "u").nups do
        reach(select(2, debug.getupvalue(holder, index)), holder)
      end
    else
      reach(debug.getmetatable(holder), holder)
      for key, field in next, holder do
        reach(key, holder)
        reach(field, holder)
      end
    end
  end
  return functions, holds_args
end
jit.off(walk, true) -- see ffi/library.lua on `pairs`

--- Call it before any of the user's code is loaded.
function later_code.note_libraries()
  for _, found in ipairs((walk {})) do
    is_library[debug.getinfo(found, "S").source] = true
  end
end

---@param roots table
---@return { may_read_args: boolean, was_named: table<string, boolean> }
function later_code.outlook(roots)
  local functions, may_read_args = walk(roots)
  local names = {}
  for _, found in ipairs(functions) do
    local source = debug.getinfo(found, "S").source
    if not (is_library[source] or reflection.is_built_in(found)) then reflection.add_names(found, names) end
  end
  for name in pairs(names) do
    was_named[name] = true
  end
  for _, name in ipairs(WAYS_IN) do
    may_read_args = may_read_args or names[name] ~= nil
  end
  return { may_read_args = may_read_args, was_named = was_named }
end

return later_code
