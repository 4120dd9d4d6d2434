--- The standard input of this process.
local ffi = require "ffi"

ffi.cdef "size_t __fbufsize(void *);"

local stdin = {}

local FILE = io.stdin

--- The C library makes a stream's buffer at its first read.
---@return boolean
function stdin.was_read()
  return ffi.C.__fbufsize(FILE) > 0
end

return stdin
