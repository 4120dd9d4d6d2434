--- Reads the JSON objects of a run or a comparison. Every fault is an error that names the file and the line.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local text = require "ddprt.report.text"

local document = {}

local has_cjson, cjson = pcall(require, "cjson.safe") -- dkjson takes minutes over a million lines
if not has_cjson then blame.raise_at(nil, "a Lua module is missing: install the package lua-cjson") end

document.null = cjson.null

---@param path string
---@param line integer?
---@param format string
---@param ... any
function document.refuse(path, line, format, ...)
  blame.raise_at(nil, "%s", text.clean(("%s: %s"):format(line and path .. ":" .. line or path, format:format(...))))
end

--- Opens a file, past any byte order mark.
---@param path string
---@return file*
function document.open(path)
  local file, problem = io.open(path, "rb")
  local start
  if file then
    start, problem = file:read(3)
  end
  if problem then document.refuse(path, nil, "cannot read it: %s", (problem:gsub("^.*: ", ""))) end
  if start ~= "\239\187\191" then assert(file):seek "set" end
  return assert(file)
end

---@param source string
---@return table?
---@return string? problem
function document.decode(source)
  local object, problem = cjson.decode(source)
  if type(object) == "table" and object[1] == nil then return object end
  if not problem then return nil, "it is another kind of value" end
  return nil, (problem:gsub("^%u", string.lower):gsub("T_END", "the end"):gsub("T_[%u_]+", "something else"))
end

--- Returns the fields that `kinds` names. A null counts as missing.
---@param path string
---@param object any
---@param kinds table<string, ddprt.Kind>
---@return table
function document.fields(path, object, kinds)
  if type(object) ~= "table" then document.refuse(path, nil, "%s is not an object", check.show(object)) end
  local fields = {}
  for _, name in ipairs(check.sorted_keys(kinds)) do
    local value = object[name]
    if value ~= nil and value ~= cjson.null then
      if not kinds[name].test(value) then
        document.refuse(path, nil, "%s must be %s, not %s", name, kinds[name].expected, check.show(value))
      end
      fields[name] = value
    end
  end
  return fields
end

--- The fields of a file of one object, or nil if there is no such file.
---@param path string
---@param kinds table<string, ddprt.Kind>
---@return table?
---@return table? object all of it, unchecked
function document.read(path, kinds)
  if not files.exists(path) then return nil end
  local file = document.open(path)
  local source = file:read "*a"
  file:close()
  local object, problem = document.decode(source)
  if not object then
    local before = source:sub(1, (tonumber(assert(problem):match "character (%d+)") or 1) - 1):gsub("%s+$", "")
    document.refuse(path, 1 + select(2, before:gsub("\n", "")), "this is not a JSON object: %s", problem)
  end
  return document.fields(path, object, kinds), object
end

return document
