--- JSON. Keys are sorted, so that the same data gives the same text. NaN and infinity are written as null.
local check = require "ddprt.base.check"
local dkjson = require "dkjson"
local next = require("ddprt.base.next").interpreted
local utf8 = require "ddprt.utf8"

local json = {}

local OBJECT, ARRAY = {}, {}

---@param byte string
---@return string
local function escape(byte)
  return ("\\x%02X"):format(byte:byte())
end

--- A byte that is not UTF-8 is written as the text \xNN, since other programs would refuse the whole file for it.
---@param text string
---@return string
local function quote(text)
  if not text:find "[^%w_.]" then return '"' .. text .. '"' end -- most names in a step's metrics
  return dkjson.quotestring(utf8.repair(text, escape))
end

---@param value any
---@param keys string[]? of an object, in the order to write them
---@return string
function json.encode(value, keys)
  if type(value) == "string" then return quote(value) end
  if type(value) == "number" and value - value == 0 then return tostring(value) end
  if type(value) ~= "table" then return tostring(dkjson.encode(value)) end
  local is_list, fields = not keys and (#value > 0 or not next(value)), {}
  for index, key in ipairs(keys or check.sorted_keys(value)) do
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
