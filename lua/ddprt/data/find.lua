local blame = require "ddprt.base.blame"
local files = require "ddprt.ffi.files"

--- The path of one of a data set's files, which may be gzipped.
---@param folder string
---@param name string
---@param remedy string
---@return string
return function(folder, name, remedy)
  for _, path in ipairs { folder .. "/" .. name, folder .. "/" .. name .. ".gz" } do
    if files.exists(path) then return path end
  end
  return blame.raise("there is no %s or %s.gz in %s: %s", name, name, folder, remedy) --[[@as string]]
end
