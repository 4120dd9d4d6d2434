--- JSON. Objects are written with their keys sorted, so that the same data is the same text; NaN and infinity as null.
local check = require "ddprt.base.check"
local dkjson = require "dkjson"
local utf8 = require "ddprt.utf8"

local json = {}

local OBJECT, ARRAY = {}, {}

---@param byte string
---@return string
local function spell(byte)
  return ("\\x%02X"):format(byte:byte())
end

--- Other programs refuse a whole file for one byte that is not UTF-8. Spelt out, two such names still differ.
---@param text string
---@return string
local function quote(text)
  return dkjson.quotestring(utf8.repair(text, spell))
end

---@param value any
---@return string
function json.encode(value)
  if type(value) == "string" then return quote(value) end
  if type(value) ~= "table" then return tostring(dkjson.encode(value)) end
  local is_list, fields = #value > 0 or not next(value), {}
  for index, key in ipairs(check.sorted_keys(value)) do
    fields[index] = (is_list and "" or quote(tostring(key)) .. ":") .. json.encode(value[key])
  end
  return (is_list and "[%s]" or "{%s}"):format(table.concat(fields, ","))
end

--- Returns nil and the reason unless the text is one JSON value. null becomes false.
---@param text string
---@return any
---@return string? problem
function json.decode(text)
  local ok, value, after, problem = pcall(dkjson.decode, text, 1, false, OBJECT, ARRAY)
  if not ok then return nil, "it is damaged, or nested too deeply" end
  if problem then return nil, problem end
  if text:find("%S", after) then return nil, "more follows its end" end
  return value
end

---@param decoded any
---@return boolean
function json.is_object(decoded)
  return getmetatable(decoded) == OBJECT
end

---@param decoded any
---@return boolean
function json.is_array(decoded)
  return getmetatable(decoded) == ARRAY
end

return json
