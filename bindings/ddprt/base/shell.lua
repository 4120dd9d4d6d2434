--- Words for a shell, which reads each back as it is.
local shell = {}

--- For a command that we run.
---@param word string
---@return string
function shell.quote(word)
  if word:find "^[%w_./:,+@%%-][%w_./:,+@%%=-]*$" then return word end
  return "'" .. word:gsub("'", "'\\''") .. "'"
end

--- For a command that we print, so with no control characters but newlines. Not every sh reads their escapes.
---@param word string
---@return string
function shell.show(word)
  return (shell.quote(word):gsub("[^%C\n]", function(control)
    return ("'$'\\%03o''"):format(control:byte())
  end))
end

return shell
