--- In `return f(x)`, Lua drops the caller's frame before `f` starts, so no error in `f` could name that line. Users'
--- source is therefore rewritten, within each line, to
---     if is_users[f] then return f(x) end return select(1, f(x))
--- The second call keeps the frame. The first is still a tail call, so that a user's recursion needs no stack.
local blame = require "ddprt.base.blame"
local tokens_of = require "ddprt.script.tokens"

local is_users = setmetatable({}, {
  __mode = "k",
  __index = function(known, callee)
    if type(callee) ~= "function" then return false end
    local info = debug.getinfo(callee, "S")
    known[callee] = info.what ~= "C" and not blame.is_ours(info.source)
    return known[callee]
  end,
})

--- What `object[key]` holds, unless finding that would run code: the call itself must be the only one to run it.
---@param object any
---@param key any
---@return any
local function peek(object, key)
  if type(object) ~= "table" then return nil end
  local value, class = rawget(object, key), getmetatable(object)
  if value == nil and type(class) == "table" then value = peek(rawget(class, "__index"), key) end
  return value
end

local PEEK = '("")["ddprt.peek"](%s, %s)'
local OWN_CALL, KEEP_FRAME = 'if ("")["ddprt.is_users"][ %s ] then %s end ', ' ("")["ddprt.select"](1,'

local ENDS_BLOCK = { ["end"] = true, ["else"] = true, ["elseif"] = true, ["until"] = true, [";"] = true }

--- If the tokens from `first` to the end of the block are one call: the indices of its arguments' first and last.
---@param tokens ddprt.Token[]
---@param first integer
---@return integer?
---@return integer?
local function find_call(tokens, first)
  local head = tokens[first]
  if not head or ENDS_BLOCK[head.text] or head.text == "function" or head.text == "not" then return nil end
  if head.kind ~= "name" and head.text ~= "(" then return nil end
  local last, arguments = head.closer or first, nil
  while tokens[last + 1] and not ENDS_BLOCK[tokens[last + 1].text] do
    local suffix = tokens[last + 1]
    if suffix.text == "." or suffix.text == ":" then
      last, arguments = last + 2, nil
    elseif suffix.closer or suffix.kind == "string" then
      last, arguments = suffix.closer or last + 1, suffix.text ~= "[" and last + 1 or nil
    else
      return nil
    end
  end
  return arguments, last
end

--- Whether a call's statement can be copied with no new line or function, and its callee looked up with no call.
---@param tokens ddprt.Token[]
---@param first integer
---@param arguments integer
---@param last integer
---@return boolean
local function is_repeatable(tokens, first, arguments, last)
  for index = first, last do
    local token = tokens[index]
    local opens_call = token.text == "("
      or token.text == "{"
      or token.kind == "string" and tokens[index - 1].text ~= "["
    if token.text == "function" or opens_call and index < arguments then return false end
  end
  return true
end

--- An expression with no calls, rewritten to index by `peek`. Nil if it mixes indexing with operators.
---@param source string
---@param tokens ddprt.Token[]
---@param first integer
---@param last integer
---@return string?
local function peeking(source, tokens, first, last)
  local text, index = tokens[first].text, first + 1
  while index <= last do
    local token = tokens[index]
    local key
    if token.text == "." or token.text == ":" then
      key, index = ("%q"):format(tokens[index + 1].text), index + 2
    elseif token.text == "[" then
      key, index = peeking(source, tokens, index + 1, token.closer - 1), token.closer + 1
    else
      text = source:sub(tokens[first].first, tokens[last].last)
      return not (text:find "%[" or text:find "[^.]%.%s*[%a_]") and text or nil
    end
    if not key then return nil end
    text = PEEK:format(text, key)
  end
  return text
end

--- What goes before a statement to keep it a tail call, where that can be done.
---@param source string
---@param tokens ddprt.Token[]
---@param first integer the index of `return`
---@param arguments integer
---@param last integer
---@return string
local function own_call(source, tokens, first, arguments, last)
  local statement = source:sub(tokens[first].first, tokens[last].last)
  if statement:find "[\r\n]" or not is_repeatable(tokens, first, arguments, last) then return "" end
  local callee = peeking(source, tokens, first + 1, arguments - 1)
  return callee and OWN_CALL:format(callee, statement) or ""
end

---@param source string which Lua has accepted
---@return string
return function(source)
  -- The new code reaches these through a string: a name could be shadowed, and an upvalue would count as the user's.
  rawset(string, "ddprt.is_users", is_users)
  rawset(string, "ddprt.peek", peek)
  rawset(string, "ddprt.select", select)
  local tokens, before, after = tokens_of(source), {}, {}
  for index, token in ipairs(tokens) do
    if token.text == "return" then
      local arguments, last = find_call(tokens, index + 1)
      if arguments and last then
        before[index], after[index], after[last] = own_call(source, tokens, index, arguments, last), KEEP_FRAME, ")"
      end
    end
  end
  local parts, done = {}, 0
  for index, token in ipairs(tokens) do
    if after[index] then
      table.insert(parts, source:sub(done + 1, token.first - 1) .. (before[index] or "") .. token.text .. after[index])
      done = token.last
    end
  end
  return table.concat(parts) .. source:sub(done + 1)
end
