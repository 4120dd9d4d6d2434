--- Reads the JSON of a run's files. What is not sound is left to the caller to explain.
local blame = require "ddprt.base.blame"
local read_file = require "ddprt.read_file"

local lines = {}

--- The module is loaded late, since training does without it.
---@param source string
---@return table?
local function decode(source)
  local has_cjson, cjson = pcall(require, "cjson.safe")
  if not has_cjson then blame.raise_at(nil, "a Lua module is missing: install the package lua-cjson") end
  local object = cjson.decode((source:gsub("^\239\187\191", "")))
  return type(object) == "table" and object or nil
end

--- Empty if the file is missing or damaged.
---@param path string
---@return table
function lines.object(path)
  return decode(read_file(path) or "") or {}
end

--- Calls `take` with each line's object, until a line is none or is refused. Returns that line's number.
---@param path string
---@param take fun(object: table): boolean
---@return integer?
function lines.each(path, take)
  local file, number = io.open(path, "rb"), 0
  if not file then return nil end
  for source in
    function()
      return file:read "*l" -- unlike `lines`, it does not raise if the path is a folder
    end
  do
    number = number + 1
    local object = decode(source)
    if source:find "%S" and not (object and take(object)) then
      file:close()
      return number
    end
  end
  file:close()
  return nil
end

return lines
