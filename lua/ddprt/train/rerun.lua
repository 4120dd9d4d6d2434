--- Ends a script's first run, and takes back what it changed in this process, so that it can start over.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local pairs = require "ddprt.base.pairs"
local settings = require "ddprt.settings"

local rerun = {}

---@param fields table
---@return table
local function copy_of(fields)
  local copy = {}
  for key, held in pairs(fields) do
    copy[key] = held
  end
  return copy
end

--- Call it before the first run. The function that it returns also unloads the modules and globals that the run has
--- added, since they may hold what it drew.
---@param public table the module "ddprt"
---@return fun()
function rerun.undoing(public)
  local added_to, changed = { [_G] = copy_of(_G), [package.loaded] = copy_of(package.loaded) }, {}
  -- A script may set arguments in these tables, or wrap their functions.
  local function remember(fields)
    if type(fields) == "table" then changed[fields] = changed[fields] or copy_of(fields) end
    return fields
  end
  for _, fields in ipairs { public, settings.args, io, math, string, table } do
    remember(fields)
  end
  for _, held in pairs(public) do
    remember(held)
  end
  local load_name = getmetatable(public).__index
  getmetatable(public).__index = function(_, name)
    changed[public][name] = remember(load_name(public, name))
    return changed[public][name]
  end
  local given = copy_of(settings.unread)
  return function()
    debug.sethook()
    for name, setting in pairs(given) do
      if not settings.unread[name] then changed[settings.args][name] = setting.value end -- it still counts as read
    end
    for names, before in pairs(added_to) do
      for _, name in ipairs(check.sorted_keys(names)) do
        if before[name] == nil and not tostring(name):find "^ddprt%." then rawset(names, name, nil) end
      end
    end
    for fields, before in pairs(changed) do
      for key in pairs(fields) do
        rawset(fields, key, before[key])
      end
      for key, held in pairs(before) do
        rawset(fields, key, held)
      end
    end
    collectgarbage()
  end
end

--- Raises, and again at any further instruction of the user's, so that a `pcall` cannot let the first run go on.
function rerun.abandon()
  jit.flush() -- compiled code calls no hook
  debug.sethook(function()
    if not blame.is_ours(debug.getinfo(2, "S").source) then error("the script starts over", 0) end
  end, "", 1)
  error("the script starts over", 0)
end

return rerun
