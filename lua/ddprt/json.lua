--- JSON whose objects have their keys sorted, so that the same data is the same text. NaN and infinity become null.
local check = require "ddprt.ffi.check"
local dkjson = require "dkjson"

local json = {}

---@param value any
---@return string
function json.encode(value)
  if type(value) ~= "table" or #value > 0 or not next(value) then
    return dkjson.encode(value) --[[@as string]]
  end
  local fields = {}
  for index, key in ipairs(check.sorted_keys(value)) do
    fields[index] = dkjson.quotestring(key) .. ":" .. json.encode(value[key])
  end
  return "{" .. table.concat(fields, ",") .. "}"
end

return json
