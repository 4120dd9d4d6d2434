--- The standard input of this process.
local ffi = require "ffi"

ffi.cdef "size_t __fbufsize(void *);"

local stdin = {}

local FILE = io.stdin

--- Whether anything has been read from it. The C library allocates a stream's buffer at the first read.
---@return boolean
function stdin.was_read()
  return ffi.C.__fbufsize(FILE) > 0
end

return stdin
