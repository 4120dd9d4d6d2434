--- Tells `compare` which names a run has looked up in `ddprt.args`. Each rank leaves an empty file in the run's folder
--- as it reads a name. That needs no collective in mid-step, and it outlasts a run that is killed.
local blame = require "ddprt.base.blame"
local folders = require "ddprt.ffi.folders"
local settings = require "ddprt.settings"

local reads = {}

local PREFIX, PATTERN = ".read-", "^%.read%-([%a_][%w_]*)$"

--- On a rank. It notes names that have no value too, since a later command may sweep them.
---@param folder string
---@param swept string[] the names that must not go unnoted
function reads.note_in(folder, swept)
  local metatable, is_noted, is_swept = getmetatable(settings.args), {}, {}
  local look_up = metatable.__index
  for _, name in ipairs(swept) do
    is_swept[name] = true
  end
  function metatable.__index(args, name)
    if not is_noted[name] and type(name) == "string" and (PREFIX .. name):find(PATTERN) then
      local file, problem = io.open(folder .. "/" .. PREFIX .. name, "w")
      if file then
        file:close()
      elseif is_swept[name] then
        blame.raise("every rank of a sweep must be able to write to the run's folder: %s", problem)
      end
      is_noted[name] = true
    end
    return look_up(args, name)
  end
end

---@param folder string
---@return string[]
function reads.noted_in(folder)
  local names = {}
  for _, file in ipairs(folders.list(folder)) do
    names[#names + 1] = file:match(PATTERN)
  end
  return names
end

---@param folder string
function reads.clear(folder)
  for _, name in ipairs(reads.noted_in(folder)) do
    os.remove(folder .. "/" .. PREFIX .. name)
  end
end

return reads
