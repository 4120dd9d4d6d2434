--- Compares the records of which Lua files runs loaded.
local check = require "ddprt.base.check"
local read_file = require "ddprt.read_file"
local storage = require "ddprt.ffi.storage"

local code = {}

---@param digests ddprt.Code
---@param has_changed fun(path: string): any
---@return string?
local function list(digests, has_changed)
  local paths = {}
  for _, path in ipairs(check.sorted_keys(digests)) do
    if has_changed(path) then table.insert(paths, tostring(path)) end
  end
  return paths[1] and table.concat(paths, ", ")
end

--- The files that both loaded, but with other texts.
---@param own ddprt.Code?
---@param other ddprt.Code?
---@return string?
function code.conflicts(own, other)
  if type(own) ~= "table" or type(other) ~= "table" then return nil end
  return list(own, function(path)
    return other[path] and other[path] ~= own[path]
  end)
end

--- The files that are now edited or gone.
---@param digests ddprt.Code?
---@return string?
function code.outdated(digests)
  if not digests then return nil end
  return list(digests, function(path)
    local source = read_file(path)
    return not source or storage.digest(source) ~= digests[path]
  end)
end

return code
