--- Writes a line of metrics as `json.encode` would, at a fraction of the cost: most lines have the last one's keys.
local check = require "ddprt.base.check"
local json = require "ddprt.json"

---@param line table<string, any>
---@param keys string[]
---@return boolean
local function has_just(line, keys)
  local count = 0
  for _ in pairs(line) do
    count = count + 1
    if line[keys[count]] == nil then return false end
  end
  return count == #keys
end

---@return fun(line: table<string, number|string|boolean>): string
return function()
  local keys, parts = {}, {} -- the parts are each key's text and then its value
  return function(line)
    if not has_just(line, keys) then
      keys, parts = check.sorted_keys(line), {}
      for index, key in ipairs(keys) do
        parts[2 * index - 1] = (index == 1 and "{" or ",") .. json.encode(key) .. ":"
      end
      parts[2 * #keys + 1] = "}\n"
    end
    for index, key in ipairs(keys) do
      local value = line[key]
      if type(value) == "boolean" then
        value = tostring(value)
      elseif type(value) ~= "number" or value - value ~= 0 then
        value = json.encode(value)
      end
      parts[2 * index] = value
    end
    return table.concat(parts)
  end
end
