--- Splits Lua source into tokens, as finely as finding its calls needs, and drops its comments.

---@class ddprt.Token
---@field text string
---@field kind "name"|"string"|"other" a keyword counts as a name
---@field first integer its first byte in the source
---@field last integer
---@field closer integer? for an opening bracket, the index of the token that closes it

local OPENS, CLOSES = { ["("] = true, ["["] = true, ["{"] = true }, { [")"] = true, ["]"] = true, ["}"] = true }

--- The last byte of the long string that starts at `first`, if one does.
---@param source string
---@param first integer
---@return integer?
local function long_string_end(source, first)
  local level = source:match("^%[(=*)%[", first)
  return level and select(2, source:find("]" .. level .. "]", first, true))
end

---@param source string
---@param first integer the opening quote
---@return integer
local function quoted_end(source, first)
  local stops = "[\\" .. source:sub(first, first) .. "]"
  local stop = source:find(stops, first + 1)
  while stop and source:sub(stop, stop) == "\\" do
    stop = source:find(stops, stop + 2)
  end
  return stop or #source
end

--- The kind and the last byte of what starts at `first`.
---@param source string
---@param first integer
---@return "name"|"string"|"other"|"comment"
---@return integer
local function scan(source, first)
  local function end_of(pattern)
    return (select(2, source:find(pattern, first)))
  end
  local last = end_of "^[%a_\128-\255][%w_\128-\255]*"
  if last then return "name", last end
  if end_of "^%-%-" then return "comment", long_string_end(source, first + 2) or end_of "^[^\r\n]*" end
  last = end_of "^['\"]" and quoted_end(source, first) or long_string_end(source, first)
  if last then return "string", last end
  return "other", end_of "^%d[%w.]*" or end_of "^%.+" or first
end

---@param source string a file that Lua has accepted, or some of its lines
---@return ddprt.Token[]
return function(source)
  local tokens, open = {}, {}
  -- LuaJIT skips a byte order mark, and then a line that starts with #.
  local start = source:match "^\239\187\191()" or 1
  local first = source:find("%S", source:match("^#[^\r\n]*()", start) or start)
  while first do
    local kind, last = scan(source, first)
    if kind ~= "comment" then
      local text = source:sub(first, last)
      tokens[#tokens + 1] = { text = text, kind = kind, first = first, last = last }
      if OPENS[text] then table.insert(open, tokens[#tokens]) end
      if CLOSES[text] and open[1] then table.remove(open).closer = #tokens end
    end
    first = source:find("%S", last + 1)
  end
  return tokens
end
