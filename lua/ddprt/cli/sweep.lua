--- `--sweep`: its values, and their combinations.
local check = require "ddprt.base.check"
local set = require "ddprt.cli.set"
local text = require "ddprt.report.text"

local sweep = {}

---@class ddprt.Sweep
---@field name string
---@field typed string
---@field values ddprt.SweptValue[]

--- A value for each swept name.
---@alias ddprt.Combination table<string, ddprt.SweptValue>

local RANKS = check.whole_between(1, 2 ^ 16)

--- Splits at the commas that are not in double quotes.
---@param list string
---@return string[]
local function split(list)
  local words, from = {}, 1
  while from <= #list + 1 do
    local comma = list:find(",", list:match('^%s*"[^"]*"()', from) or from, true) or #list + 1
    words[#words + 1], from = list:sub(from, comma - 1):match "^%s*(.-)%s*$", comma + 1
  end
  return words
end

--- By text, since a plan compares each value many times.
---@type table<string, { value: any }>
local parsed = {}

--- What a script gets for a value's text.
---@param given string
---@return any
function sweep.value_of(given)
  parsed[given] = parsed[given] or set.parse("name=" .. given) or { value = given }
  return parsed[given].value
end

---@param name string
---@param word string
---@return ddprt.SweptValue?
---@return string? problem
local function parse_value(name, word)
  if word == "" then return nil, "has an empty value" end
  if text.clean(word) ~= word then return nil, "has a value that is not one line of plain text" end
  local quoted = word:match '^"([^"]*)"$'
  if not quoted and word:find '[][(){}"$]' then
    return nil, ("has %s, but a value is never code: put it in double quotes if it is text"):format(check.show(word))
  end
  -- `--set` takes the quotes off only where the text needs them.
  if quoted and sweep.value_of(word) ~= quoted then word = quoted end
  local setting = set.parse(name .. "=" .. word)
  if not setting then
    return nil, ('has %s, which is true in Lua: write false or nil, or "%s" for the text'):format(word, word)
  end
  local value = setting.value
  if type(value) == "number" and value - value ~= 0 then return nil, ("has %s, which is not finite"):format(word) end
  if name == "n" and not RANKS.test(value) then
    return nil, ("is the rank count, which must be %s, not %s"):format(RANKS.expected, check.show(word))
  end
  if value == nil then return { name = name, text = "nil", value = "nil" } end
  return { name = name, text = word, value = value }
end

--- Whether a script could not tell two values apart. To a script, no value is nil.
---@param first ddprt.SweptValue?
---@param second ddprt.SweptValue?
---@return boolean
function sweep.is_same(first, second)
  local one, other = first and first.text or "nil", second and second.text or "nil"
  return one == other or sweep.value_of(one) == sweep.value_of(other)
end

---@param typed string NAME=A,B
---@return ddprt.Sweep?
---@return string? problem
function sweep.parse(typed)
  local name, list = typed:match "^%s*([^=]-)%s*=(.*)$"
  if not name then return nil, ("--sweep needs NAME=A,B, not %s"):format(check.show(typed)) end
  if not (name:find "^[%a_][%w_]*$" and load("local " .. name)) then
    return nil, ("--sweep needs a name that a Lua variable could have, such as lr, not %s"):format(check.show(name))
  end
  local values = {}
  for index, word in ipairs(split(list)) do
    local value, problem = parse_value(name, word)
    if not value then return nil, ("--sweep %s %s"):format(name, problem) end
    for _, earlier in ipairs(values) do
      if sweep.is_same(earlier, value) then
        return nil, ("--sweep %s has one value twice, as %s and %s: give it once"):format(name, earlier.text, word)
      end
    end
    values[index] = value
  end
  return { name = name, typed = typed, values = values }
end

--- The first sweep's value changes slowest. With no sweep there is one combination, which is empty.
---@param sweeps ddprt.Sweep[]
---@return ddprt.Combination[]
function sweep.combinations(sweeps)
  local count, all = 1, {}
  for _, each in ipairs(sweeps) do
    count = count * #each.values
  end
  for index = 1, count do
    local combination, stride = {}, count
    for _, each in ipairs(sweeps) do
      stride = stride / #each.values
      combination[each.name] = each.values[math.floor((index - 1) / stride) % #each.values + 1]
    end
    all[index] = combination
  end
  return all
end

--- Whether two combinations have the same values for these names.
---@param first ddprt.Combination
---@param second ddprt.Combination
---@param names string[]
---@return boolean
function sweep.agree(first, second, names)
  for _, name in ipairs(names) do
    if not sweep.is_same(first[name], second[name]) then return false end
  end
  return true
end

--- "lr=0.1, n=4"
---@param values ddprt.SweptValue[]
---@return string
function sweep.describe(values)
  local words = {}
  for index, each in ipairs(values) do
    words[index] = each.name .. "=" .. each.text
  end
  return table.concat(words, ", ")
end

return sweep
