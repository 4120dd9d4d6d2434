--- The `$NAME`s in an expression of `ddprt compare`. A `$` in a string, a comment or a file's name is only text.
local tokens_of = require "ddprt.script.tokens"

local placeholders = {}

---@class ddprt.Placeholder
---@field name string
---@field first integer the byte of its `$`
---@field last integer
---@field option string? the key of the table's field whose value it is in

---@param expression string
---@return ddprt.Placeholder[]
function placeholders.find(expression)
  if expression:lower():find "%.lua$" then return {} end
  local tokens, found, keys, depth = tokens_of(expression), {}, {}, 1
  for index, token in ipairs(tokens) do
    local before, after = tokens[index - 1], tokens[index + 1]
    if token.text == "$" and after and after.kind == "name" and after.first == token.last + 1 then
      table.insert(found, { name = after.text, first = token.first, last = after.last, option = keys[depth] })
    elseif token.text:find "^[({[]$" then
      local is_grouping = token.text == "(" and before and before.text:find "^[-=+*/^(]$"
      depth, keys[depth + 1] = depth + 1, is_grouping and keys[depth] or nil
    elseif token.text:find "^[)}%]]$" then
      depth = depth - 1
    elseif token.text == "," or token.text == ";" then
      keys[depth] = nil
    elseif token.kind == "name" and after and after.text == "=" and before and before.text:find "^[{,;]$" then
      keys[depth] = token.text
    end
  end
  return found
end

---@param expression string
---@param text_of fun(name: string): string? nil leaves the placeholder
---@return string
function placeholders.replace(expression, text_of)
  local pieces, from = {}, 1
  for _, each in ipairs(placeholders.find(expression)) do
    table.insert(pieces, expression:sub(from, each.first - 1) .. (text_of(each.name) or ("$" .. each.name)))
    from = each.last + 1
  end
  return table.concat(pieces) .. expression:sub(from)
end

--- The expression as a run gets it. It reads each value when it needs it, so no value is ever taken for code.
---@param expression string
---@return string
function placeholders.to_lua(expression)
  return placeholders.replace(expression, function(name)
    return ("(ddprt.args.%s)"):format(name)
  end)
end

return placeholders
