--- Tells a report's page from other files, which must not be replaced unasked.
local files = require "ddprt.ffi.files"

local file = {}

--- The end of the page's title, which holds at most 200 escaped characters.
local TITLE_END, HEAD_NBYTES = " · ddprt</title>", 4096

---@param path string
---@return boolean
function file.is_one(path)
  return files.start_of(path, HEAD_NBYTES):find(TITLE_END, 1, true) ~= nil
end

return file
