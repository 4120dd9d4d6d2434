--- Key paths, such as hooks[2].residual, which name a tree's entries in messages and its tensors in files.
local storage = require "ddprt.ffi.storage"

local paths = {}

---@alias ddprt.Key string|number|boolean

---@class ddprt.KeyPath
---@field parent ddprt.KeyPath? nil at the root
---@field key ddprt.Key?
---@field path string? once it has been asked for
---@field is_absent_on_first boolean? while ranks are merged: whether the first had nothing there

local LONGEST, KEPT_END = 240, 100

---@param character string
---@return string
local function escaped(character)
  return ("\\x%02x"):format(character:byte())
end

--- No two entries get one path. A long one has a digest in place of its middle, so that depth costs linear time.
---@param path string
---@param key ddprt.Key
---@return string
local function extend(path, key)
  if type(key) ~= "string" then
    path = ("%s[%s]"):format(path, type(key) == "number" and ("%.17g"):format(key) or key)
  elseif key:find "^[%a_][%w_]*$" and not key:find "^__" then -- files keep names such as __index__ for themselves
    path = path == "" and key or path .. "." .. key
  else
    path = ("%s['%s']"):format(path, (key:gsub("[%c'\\\128-\255]", escaped)))
  end
  if #path <= LONGEST then return path end
  return ("%s<%s>%s"):format(path:sub(1, KEPT_END), storage.digest(path), path:sub(-KEPT_END))
end

---@param at ddprt.KeyPath
---@return string
function paths.of(at)
  local unnamed = {}
  while at.parent and not at.path do
    unnamed[#unnamed + 1] = at
    at = at.parent --[[@as ddprt.KeyPath]]
  end
  local path = at.path or ""
  for index = #unnamed, 1, -1 do
    path = extend(path, unnamed[index].key)
    unnamed[index].path = path
  end
  return path == "" and "the tree" or path
end

--- The entry that some keys lead to from the root.
---@param keys ddprt.Key[]
---@return ddprt.KeyPath
function paths.at(keys)
  local at = {}
  for _, key in ipairs(keys) do
    at = { parent = at, key = key }
  end
  return at
end

--- The keys that lead from the root.
---@param at ddprt.KeyPath
---@return ddprt.Key[]
function paths.keys(at)
  local upwards, keys = {}, {}
  while at and at.parent do
    upwards[#upwards + 1], at = at.key, at.parent
  end
  for index = 1, #upwards do
    keys[index] = upwards[#upwards + 1 - index]
  end
  return keys
end

--- Raises a message that starts with the path.
---@param at ddprt.KeyPath
---@param format string
---@param ... any
function paths.refuse(at, format, ...)
  error(paths.of(at) .. " " .. format:format(...), 0)
end

return paths
